# Fine-tune all of Qwen3-30B-A3B on long traces. The planner chooses the expert and context sizes.
apiVersion: trainmaster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: qwen3-moe-long
spec:
  model:
    source: hf://Qwen/Qwen3-30B-A3B-Instruct-2507
  data:
    train:
      - {source: pvc://data/traces}
    validationFraction: 0.01
  resources:
    nodes: 4
    minNodes: 2  # it goes on if it loses one or two
    gpu: {type: h100-sxm, perNode: 8}
  training: {sequenceLength: 131072, globalBatchSize: 32}
  optimizer: {name: muon}
  output:
    location: pvc://models/qwen3-moe-long
  runPolicy: {gracePeriod: 10m}  # time to save 230 GiB
