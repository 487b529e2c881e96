# Publishes both images and the chart for a tag such as v0.1.0. docs/development.md has its settings.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read
  packages: write

jobs:
  publish:
    runs-on: ${{ vars.RELEASE_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 120
    env:
      TARGET: ${{ vars.REGISTRY || format('ghcr.io/{0}', github.repository_owner) }}
    steps:
      - name: Make room for NVIDIA's image
        if: runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
      - name: Log in
        env:
          NAME: ${{ secrets.REGISTRY_USER || github.actor }}
          # GitHub's own token is never sent to another registry.
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || (!vars.REGISTRY && github.token) || '' }}
        run: |
          docker login "${TARGET%%/*}" --username "$NAME" --password-stdin <<<"$PASSWORD"
          helm registry login "${TARGET%%/*}" --username "$NAME" --password-stdin <<<"$PASSWORD"
      - name: Build and publish
        run: |
          registry=${TARGET,,}
          make publish TAG="$GITHUB_REF_NAME" REGISTRY="${registry%/}/"
