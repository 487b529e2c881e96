# The operator. The base needs Python 3.11 or later, with venv.
ARG BASE_IMAGE=docker.io/library/python:3.12-slim
FROM ${BASE_IMAGE}

COPY . /tmp/trainmaster
RUN python3 -m venv /opt/trainmaster \
 && /opt/trainmaster/bin/pip install --no-cache-dir --constraint /tmp/trainmaster/constraints.txt \
    '/tmp/trainmaster[operator]' \
 && rm -rf /tmp/trainmaster

ENV PATH=/opt/trainmaster/bin:$PATH
USER 1000:1000
ENTRYPOINT ["trainmaster"]
CMD ["operator", "--address=0.0.0.0"]
