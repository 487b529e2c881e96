# Teaches SmolLM2-135M to answer briefly and then stop. Run it from the repository's root.
# The rows are model-written and model-labelled. No country is in both files.
apiVersion: trainmaster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: quickstart
spec:
  task: sft
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M
  data:
    train:
      - source: examples/quickstart/train.jsonl
    validation:
      - source: examples/quickstart/validation.jsonl
  training: {epochs: 2, globalBatchSize: 8, sequenceLength: 128}
  optimizer: {learningRate: 1e-4}
  evaluation:
    generate: {metrics: [exactMatch, f1], maxNewTokens: 20}
  output:
    location: runs/quickstart
