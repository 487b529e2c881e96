# Tuning on thumbs up and down. Rows have a prompt, a completion, and a label that is true or false.
apiVersion: trainmaster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: qwen-kto
spec:
  task: preference
  preference: {loss: kto}
  model:
    source: hf://Qwen/Qwen2.5-7B-Instruct
  lora: {rank: 16}
  data:
    train:
      - source: hf://trl-lib/kto-mix-14k
    validationFraction: 0.02
  resources:
    gpu: {type: h100-sxm}
  training: {epochs: 1, sequenceLength: 4096}
  output:
    location: pvc://models/qwen-kto
