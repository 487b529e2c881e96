# Reinforcement learning with your own reward function. From the repository's root:
#   trainmaster run examples/grpo/job.yaml
# On a cluster, put the rows and the function on a claim, as in pvc://data/rewards.py:quotes_the_passage.
apiVersion: trainmaster.dev/v1alpha1
kind: TrainingJob
metadata: {name: smollm2-grpo}
spec:
  task: grpo
  model: {source: hf://HuggingFaceTB/SmolLM2-135M-Instruct}
  lora: {}
  grpo:
    maxNewTokens: 16
    rewards:
      - metric: f1
      - {function: "examples/grpo/rewards.py:quotes_the_passage", weight: 0.5}
  data:
    train: [{source: examples/quickstart/train.jsonl}]
    validation: [{source: examples/quickstart/validation.jsonl}]
  training: {maxSteps: 16, globalBatchSize: 4}
  optimizer: {learningRate: 5.0e-4, schedule: constant}
  output: {location: runs/grpo}
