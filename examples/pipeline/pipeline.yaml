# Tries four learning rates, runs DPO on the best adapter, and lets the result pass only if your own check agrees.
#   trainmaster run examples/pipeline/pipeline.yaml
# On a cluster, put the files and the outputs on claims, and apply the three jobs in any order.
# The rows are model-written and model-labelled.
apiVersion: trainmaster.dev/v1alpha1
kind: TrainingJob
metadata: {name: sft}
spec:
  model: {source: hf://HuggingFaceTB/SmolLM2-135M}
  lora: {}
  data:
    train: [{source: examples/quickstart/train.jsonl}]
    validation: [{source: examples/quickstart/validation.jsonl}]
  training: {maxSteps: 12, globalBatchSize: 4}
  sweep:
    parameters:
      optimizer.learningRate: [3.0e-5, 1.0e-4, 3.0e-4, 1.0e-3]
  output: {location: runs/pipeline/sft}
---
apiVersion: trainmaster.dev/v1alpha1
kind: TrainingJob
metadata: {name: dpo}
spec:
  task: preference
  model: {source: job://sft}
  lora: {}
  data:
    train: [{source: examples/pipeline/pairs.jsonl}]
  training: {globalBatchSize: 4}
  output: {location: runs/pipeline/dpo}
---
apiVersion: trainmaster.dev/v1alpha1
kind: TrainingJob
metadata: {name: approve}
spec:
  task: evaluate
  model: {source: job://dpo}
  data:
    validation: [{source: examples/quickstart/validation.jsonl}]
  evaluation:
    generate:
      metrics: [f1]
      functions: ["examples/pipeline/checks.py:is_brief"]
      maxNewTokens: 20
    require:
      f1: {atLeast: 50}
      is_brief: {atLeast: 0.8}
  output:
    location: runs/pipeline/approve
    # With HF_TOKEN set, this uploads the adapter if it passes:
    # publish: hf://my-team/approved
