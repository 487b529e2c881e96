# Preference tuning with an adapter. The reference is the model as it starts.
apiVersion: trainmaster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: qwen-dpo
spec:
  task: preference
  preference: {loss: dpo, beta: 0.1}
  model:
    source: hf://Qwen/Qwen2.5-7B-Instruct
  lora: {rank: 16}
  data:
    train:
      - source: hf://trl-lib/ultrafeedback_binarized
    validationFraction: 0.01
  resources:
    gpu: {type: h100-sxm, perNode: 2}
  training: {epochs: 1, globalBatchSize: 64, sequenceLength: 2048}
  output:
    location: pvc://models/qwen-dpo
