# Teach SmolVLM to read bar charts, on a CPU. First draw them: python examples/images/charts.py runs/charts
apiVersion: trainmaster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: charts
spec:
  model:
    source: hf://HuggingFaceTB/SmolVLM-256M-Instruct
    imageProcessor: {do_image_splitting: false}  # one tile for each chart, and not seventeen
  lora: {rank: 16}
  data:
    train: [{source: runs/charts/train.jsonl}]
    validation: [{source: runs/charts/validation.jsonl}]
  training: {epochs: 2, globalBatchSize: 8}
  optimizer: {learningRate: 1e-3}
  evaluation:
    generate: {maxNewTokens: 8}
  output:
    location: runs/charts-model
