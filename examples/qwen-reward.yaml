# A reward model. A GRPO job names it as grpo.rewards: [{model: {source: job://qwen-reward}}].
apiVersion: trainmaster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: qwen-reward
spec:
  task: reward
  model:
    source: hf://Qwen/Qwen2.5-1.5B-Instruct
  data:
    train:
      - source: hf://trl-lib/ultrafeedback_binarized
    validationFraction: 0.01
  resources:
    gpu: {type: h100-sxm}
  training: {epochs: 1, globalBatchSize: 64, sequenceLength: 2048}
  output:
    location: pvc://models/qwen-reward
