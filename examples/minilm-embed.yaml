# An embedding model that finds a question's passage. Each question has the step's 255 other passages as negatives.
apiVersion: trainmaster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: minilm-embed
spec:
  task: embed
  model:
    source: hf://sentence-transformers/all-MiniLM-L6-v2
  data:
    train:
      - source: hf://rajpurkar/squad
        columns: {anchor: question, positive: context}
        ignoreColumns: [answers]
    validation:
      - source: hf://rajpurkar/squad
        split: validation
        columns: {anchor: question, positive: context}
        ignoreColumns: [answers]
  resources:
    gpu: {type: l4}
  training: {epochs: 1, globalBatchSize: 256}
  output:
    location: pvc://models/minilm-embed
