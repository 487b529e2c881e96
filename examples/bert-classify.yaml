# Rows have a text and a label. The source may also be the model/ of a pre-training job.
apiVersion: trainmaster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: bert-classify
spec:
  task: classify
  model:
    source: hf://google-bert/bert-base-uncased
  data:
    train:
      - source: hf://fancyzhx/ag_news
    validationFraction: 0.02
  resources:
    gpu: {type: l4}
  training: {epochs: 2, sequenceLength: 256}
  output:
    location: pvc://models/bert-classify
    export: best
