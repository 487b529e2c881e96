# Llama 3.2 1B learns from Llama 3.1 8B, which has the same vocabulary.
apiVersion: trainmaster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: llama3-distill
spec:
  task: distill
  distillation:
    teacher: {source: hf://meta-llama/Llama-3.1-8B-Instruct}
    temperature: 2
  model:
    source: hf://meta-llama/Llama-3.2-1B-Instruct
  data:
    train:
      - source: hf://trl-lib/Capybara
    validationFraction: 0.01
  resources:
    gpu: {type: h100-sxm, perNode: 4}
  training: {epochs: 1, globalBatchSize: 64}
  optimizer: {learningRate: 2e-5}
  output:
    location: pvc://models/llama3-distill
  envFrom:
    - secretRef: {name: huggingface}
