# Generated from operator/trainmaster/api by `make generate`.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainingjobs.trainmaster.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: trainmaster.dev
  scope: Namespaced
  names:
    kind: TrainingJob
    plural: trainingjobs
    singular: trainingjob
    shortNames:
    - tj
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Step
      type: integer
      jsonPath: .status.progress.step
    - name: Loss
      type: number
      jsonPath: .status.progress.loss
    - name: Tokens/s
      type: integer
      jsonPath: .status.progress.tokensPerSecond
    - name: GPUs
      type: integer
      jsonPath: .status.plan.gpus
    - name: ETA
      type: string
      jsonPath: .status.progress.eta
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Scores
      type: string
      jsonPath: .status.evaluation.summary
      priority: 1
    - name: Reason
      type: string
      jsonPath: .status.reason
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A TrainingJob trains a language model, and leaves it in a folder that transformers loads.
        type: object
        required:
        - spec
        properties:
          spec:
            properties:
              task:
                description: 'Supervised fine-tuning, pre-training on plain text, learning prompts for a frozen model, tuning on preferences, learning from a teacher, labelling texts, a reward model, an embedding model, reinforcement learning, or scoring a model without training it. Default: sft.'
                enum:
                - sft
                - pretrain
                - prompt-learning
                - preference
                - distill
                - classify
                - reward
                - embed
                - grpo
                - evaluate
                type: string
              model:
                properties:
                  source:
                    maxLength: 512
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - message: must be hf://org/name, pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path, job://name or a path
                      rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|job://[a-z0-9]([a-z0-9.-]*[a-z0-9])?/?$|[^:]*$|[^:]*:[^/]|/)')
                    - message: must not contain '..' as a folder; write the path out
                      rule: "!self.matches('(^|/)[.][.](/|$)')"
                    description: A Hugging Face model with safetensors weights, on the hub or in a folder; a checkpoint's folder; or job://NAME, the result of that TrainingJob.
                  revision:
                    maxLength: 256
                    minLength: 1
                    type: string
                    description: 'Branch, tag or commit of a hub model. Default: main.'
                  preset:
                    enum:
                    - llama3-8b
                    - llama3-70b
                    - llama3.2-1b
                    - qwen2.5-7b
                    - gpt-124m
                    - bert-110m
                    - bert-110m-megatron
                    type: string
                    description: A known architecture. Beside a source, it lets the operator check the job before any pod.
                  config:
                    description: Overrides for keys of the model's config.json.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  tokenizer:
                    maxLength: 512
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - message: must be hf://org/name, pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path or a path
                      rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|[^:]*$|[^:]*:[^/]|/)')
                    - message: must not contain '..' as a folder; write the path out
                      rule: "!self.matches('(^|/)[.][.](/|$)')"
                    description: "A tokenizer, or a folder with vocab.json and merges.txt. Default: the source's or preset's."
                  imageProcessor:
                    description: 'Overrides for the settings of its image processor, such as {do_image_splitting: false}.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  addTokens:
                    items:
                      maxLength: 256
                      minLength: 1
                      type: string
                    maxItems: 16384
                    minItems: 1
                    type: array
                    description: Texts that become tokens of their own. Their embeddings are trained, also with lora.
                  init:
                    enum:
                    - pretrained
                    - random
                    type: string
                    description: 'The first weights. Default: pretrained with a source, else random.'
                type: object
                x-kubernetes-validations:
                - fieldPath: .revision
                  message: revision applies only to an hf:// source
                  rule: "!has(self.revision) || (has(self.source) && self.source.startsWith('hf://'))"
                - fieldPath: .source
                  message: set source or preset
                  rule: has(self.source) || has(self.preset)
                description: The model to train.
              lora:
                properties:
                  rank:
                    description: 'Inner size of each pair of matrices. Default: 16.'
                    maximum: 4096
                    minimum: 1
                    type: integer
                  alpha:
                    exclusiveMinimum: true
                    type: number
                    description: 'The update is scaled by alpha / rank. Default: twice the rank.'
                    minimum: 0
                  dropout:
                    description: "Dropout on the adapters' inputs. Default: 0.0."
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    maximum: 1
                  targetModules:
                    items:
                      maxLength: 256
                      minLength: 1
                      type: string
                    maxItems: 1024
                    minItems: 1
                    type: array
                    description: "Ends of the names of the layers to adapt, such as q_proj. Default: all-linear, which is the text model's linear layers but the head. Experts are adapted only if named: experts."
                  alsoTrain:
                    items:
                      maxLength: 256
                      minLength: 1
                      type: string
                    maxItems: 1024
                    minItems: 1
                    type: array
                    description: Ends of the names of modules to train whole, such as lm_head.
                  variant:
                    enum:
                    - dora
                    - rslora
                    type: string
                    description: dora also learns each output's magnitude. rslora scales the update by alpha / sqrt(rank).
                  quantize:
                    type: string
                    description: "Hold the frozen blocks' matrices in 4 bits: QLoRA."
                    enum:
                    - nf4
                  from:
                    maxLength: 512
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - message: must be hf://org/name, pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path, job://name or a path
                      rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|job://[a-z0-9]([a-z0-9.-]*[a-z0-9])?/?$|[^:]*$|[^:]*:[^/]|/)')
                    - message: must not contain '..' as a folder; write the path out
                      rule: "!self.matches('(^|/)[.][.](/|$)')"
                    description: An adapter to go on training, or the job or checkpoint that has it. Its rank, alpha and layers are kept.
                  allowOtherBase:
                    description: 'Take that adapter even if it seems to have been trained on another model. Default: false.'
                    type: boolean
                  merge:
                    description: 'Also write the whole model, with the adapter in it, to model/. On for classify, reward and embed. Default: false.'
                    type: boolean
                type: object
                description: Freeze the model, and train low-rank adapters on it.
              promptLearning:
                properties:
                  method:
                    description: 'Learn the virtual tokens through an encoder, or directly. Default: p-tuning.'
                    enum:
                    - p-tuning
                    - prompt-tuning
                    type: string
                  encoder:
                    properties:
                      type:
                        description: 'An MLP, or a bidirectional LSTM followed by one. Default: mlp.'
                        enum:
                        - mlp
                        - lstm
                        type: string
                      hiddenSize:
                        maximum: 65536
                        minimum: 2
                        type: integer
                        description: "Its width. Default: the model's."
                    type: object
                    description: p-tuning's encoder. It is dropped after training.
                  restoreFrom:
                    maxLength: 512
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - message: must be pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path, job://name or a path
                      rule: self.matches('^(pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|job://[a-z0-9]([a-z0-9.-]*[a-z0-9])?/?$|[^:]*$|[^:]*:[^/]|/)')
                    - message: must not contain '..' as a folder; write the path out
                      rule: "!self.matches('(^|/)[.][.](/|$)')"
                    description: An earlier job, or its model folder. Its tasks are carried over unchanged.
                  tasks:
                    description: The tasks to learn.
                    items:
                      properties:
                        name:
                          description: What rows call it in their taskname column.
                          maxLength: 64
                          minLength: 1
                          type: string
                        template:
                          description: Text with {field} placeholders and <|VIRTUAL_PROMPT_n|> markers.
                          maxLength: 16384
                          minLength: 1
                          type: string
                        virtualTokenSplits:
                          description: The number of virtual tokens that each marker stands for.
                          items:
                            maximum: 4096
                            minimum: 1
                            type: integer
                          maxItems: 64
                          minItems: 1
                          type: array
                        answerField:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: The field that the model must write. It ends the template.
                        answerOnlyLoss:
                          type: boolean
                          description: 'Train on the answer alone, not on the whole text. Default: on if there is an answerField.'
                        truncateField:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: The field that loses its tail when a row is too long. Without one, such rows are dropped.
                        initText:
                          maxLength: 4096
                          minLength: 1
                          type: string
                          description: 'prompt-tuning starts from this text. Default: random values.'
                      required:
                      - name
                      - template
                      - virtualTokenSplits
                      type: object
                    maxItems: 64
                    minItems: 1
                    type: array
                required:
                - tasks
                type: object
                x-kubernetes-validations:
                - fieldPath: .encoder
                  message: only p-tuning has an encoder
                  rule: "!has(self.encoder) || !has(self.method) || self.method == 'p-tuning'"
                - fieldPath: .tasks
                  message: 'initText needs method: prompt-tuning'
                  rule: (has(self.method) && self.method == 'prompt-tuning') || self.tasks.all(t, !has(t.initText))
                description: 'The settings of task: prompt-learning.'
              preference:
                properties:
                  loss:
                    description: 'simpo needs no reference model. kto takes single answers, each marked good or bad. Default: dpo.'
                    enum:
                    - dpo
                    - ipo
                    - simpo
                    - kto
                    type: string
                  beta:
                    exclusiveMinimum: true
                    type: number
                    description: 'Scales the rewards. Default: 0.1, and 2 for simpo.'
                    minimum: 0
                  margin:
                    minimum: 0
                    type: number
                    description: 'By how much the chosen reward is to lead (dpo, simpo). Default: 0, and 0.5 for simpo.'
                  sftWeight:
                    description: 'Adds this much cross-entropy on the chosen answers. Default: 0.0.'
                    minimum: 0
                    type: number
                  desirableWeight:
                    exclusiveMinimum: true
                    type: number
                    description: Of a good answer (kto). With neither weight, the rarer kind is weighted up to the other.
                    minimum: 0
                  undesirableWeight:
                    exclusiveMinimum: true
                    type: number
                    description: 'Of a bad answer (kto). Beside the other: 1.'
                    minimum: 0
                  reference:
                    properties:
                      source:
                        description: A causal model with the same vocabulary, on the hub, in a folder or from a job.
                        maxLength: 512
                        minLength: 1
                        type: string
                        x-kubernetes-validations:
                        - message: must be hf://org/name, pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path, job://name or a path
                          rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|job://[a-z0-9]([a-z0-9.-]*[a-z0-9])?/?$|[^:]*$|[^:]*:[^/]|/)')
                        - message: must not contain '..' as a folder; write the path out
                          rule: "!self.matches('(^|/)[.][.](/|$)')"
                      revision:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: 'Branch, tag or commit of a hub model. Default: main.'
                      adapter:
                        maxLength: 512
                        minLength: 1
                        type: string
                        x-kubernetes-validations:
                        - message: must be hf://org/name, pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path, job://name or a path
                          rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|job://[a-z0-9]([a-z0-9.-]*[a-z0-9])?/?$|[^:]*$|[^:]*:[^/]|/)')
                        - message: must not contain '..' as a folder; write the path out
                          rule: "!self.matches('(^|/)[.][.](/|$)')"
                        description: A LoRA adapter to put on it.
                    required:
                    - source
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .revision
                      message: revision applies only to an hf:// source
                      rule: "!has(self.revision) || (has(self.source) && self.source.startsWith('hf://'))"
                    description: 'What rewards are measured against. Default: the model.'
                type: object
                description: 'The settings of task: preference.'
              distillation:
                properties:
                  teacher:
                    properties:
                      source:
                        description: A causal model with the same vocabulary, on the hub, in a folder or from a job.
                        maxLength: 512
                        minLength: 1
                        type: string
                        x-kubernetes-validations:
                        - message: must be hf://org/name, pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path, job://name or a path
                          rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|job://[a-z0-9]([a-z0-9.-]*[a-z0-9])?/?$|[^:]*$|[^:]*:[^/]|/)')
                        - message: must not contain '..' as a folder; write the path out
                          rule: "!self.matches('(^|/)[.][.](/|$)')"
                      revision:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: 'Branch, tag or commit of a hub model. Default: main.'
                      adapter:
                        maxLength: 512
                        minLength: 1
                        type: string
                        x-kubernetes-validations:
                        - message: must be hf://org/name, pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path, job://name or a path
                          rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|job://[a-z0-9]([a-z0-9.-]*[a-z0-9])?/?$|[^:]*$|[^:]*:[^/]|/)')
                        - message: must not contain '..' as a folder; write the path out
                          rule: "!self.matches('(^|/)[.][.](/|$)')"
                        description: A LoRA adapter to put on it.
                    required:
                    - source
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .revision
                      message: revision applies only to an hf:// source
                      rule: "!has(self.revision) || (has(self.source) && self.source.startsWith('hf://'))"
                    description: The frozen model to learn from.
                  temperature:
                    description: "Softens both models' probabilities. Default: 1.0."
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  hardWeight:
                    description: 'The share of the loss that is plain cross-entropy. Default: 0.5.'
                    maximum: 1
                    minimum: 0
                    type: number
                required:
                - teacher
                type: object
                description: 'The settings of task: distill.'
              grpo:
                properties:
                  rewards:
                    description: An answer's reward is their weighted sum.
                    items:
                      properties:
                        metric:
                          enum:
                          - exactMatch
                          - f1
                          - rougeL
                          - toolCall
                          - validJson
                          - math
                          - choice
                          type: string
                          description: A metric of evaluation.generate, scaled to 0..1.
                        function:
                          maxLength: 512
                          minLength: 1
                          type: string
                          x-kubernetes-validations:
                          - message: must be a file on a claim, in a bucket or at a path, and a function in it, as in pvc://claim/rewards.py:name
                            rule: self.matches('^((pvc://[a-z0-9][a-z0-9.-]*/|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*/)?[^:]+[.]py:[A-Za-z_][A-Za-z0-9_]*$)')
                          - message: must not contain '..' as a folder; write the path out
                            rule: "!self.matches('(^|/)[.][.](/|$)')"
                          description: A Python function, as LOCATION/file.py:name. It is called as TRL calls it.
                        model:
                          properties:
                            source:
                              description: A sequence classifier with one output, on the hub, in a folder or from a job.
                              maxLength: 512
                              minLength: 1
                              type: string
                              x-kubernetes-validations:
                              - message: must be hf://org/name, pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path, job://name or a path
                                rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|job://[a-z0-9]([a-z0-9.-]*[a-z0-9])?/?$|[^:]*$|[^:]*:[^/]|/)')
                              - message: must not contain '..' as a folder; write the path out
                                rule: "!self.matches('(^|/)[.][.](/|$)')"
                            revision:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: 'Branch, tag or commit of a hub model. Default: main.'
                            adapter:
                              maxLength: 512
                              minLength: 1
                              type: string
                              x-kubernetes-validations:
                              - message: must be hf://org/name, pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path, job://name or a path
                                rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|job://[a-z0-9]([a-z0-9.-]*[a-z0-9])?/?$|[^:]*$|[^:]*:[^/]|/)')
                              - message: must not contain '..' as a folder; write the path out
                                rule: "!self.matches('(^|/)[.][.](/|$)')"
                              description: A LoRA adapter to put on it.
                          required:
                          - source
                          type: object
                          x-kubernetes-validations:
                          - fieldPath: .revision
                            message: revision applies only to an hf:// source
                            rule: "!has(self.revision) || (has(self.source) && self.source.startsWith('hf://'))"
                          description: A reward model.
                        weight:
                          description: 'Its factor in the sum of the rewards. Default: 1.0.'
                          type: number
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .metric
                        message: set one of metric, function and model
                        rule: '(has(self.metric) ? 1 : 0) + (has(self.function) ? 1 : 0) + (has(self.model) ? 1 : 0) == 1'
                    maxItems: 8
                    minItems: 1
                    type: array
                  generations:
                    description: 'Answers to each prompt, which are compared. Default: 8.'
                    maximum: 1024
                    minimum: 2
                    type: integer
                  maxNewTokens:
                    description: 'The most tokens of an answer. Default: 512.'
                    maximum: 131072
                    minimum: 1
                    type: integer
                  temperature:
                    description: 'Of sampling, and of the probabilities that are trained. Default: 1.0.'
                    exclusiveMinimum: true
                    maximum: 100
                    type: number
                    minimum: 0
                  beta:
                    description: 'The weight of the KL divergence from the model as it started. Default: 0.0.'
                    minimum: 0
                    type: number
                  clip:
                    description: 'How far from 1 the importance ratio of a token may count. Default: 0.2.'
                    exclusiveMaximum: true
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                    maximum: 1
                  maskTruncated:
                    description: 'Leave answers that were cut off out of the loss. Default: false.'
                    type: boolean
                  patienceSteps:
                    minimum: 1
                    type: integer
                    description: 'Stop after this many steps in a row in which no answers to a prompt differed in reward. Default: 20, or enough for 128 rows.'
                  rewardTimeout:
                    description: "The most time that a function may take for one row's answers. Default: 5m."
                    pattern: ^([0-9]{1,5}[dhms]){1,4}$
                    type: string
                  rollouts:
                    properties:
                      engine:
                        description: 'What writes the answers: the trainer with its own weights, or vLLM beside it. Default: builtin.'
                        enum:
                        - builtin
                        - vllm
                        type: string
                      gpus:
                        maximum: 65536
                        minimum: 1
                        type: integer
                        description: "Of the job's GPUs, how many run vLLM, evenly over the nodes. Default: half."
                      maxLag:
                        description: "Steps by which vLLM's weights may trail, so that both can work. Default: 1."
                        maximum: 16
                        minimum: 0
                        type: integer
                      image:
                        minLength: 1
                        type: string
                        description: "vLLM's image. Default: the operator's setting."
                    type: object
                    description: Where the answers are written.
                required:
                - rewards
                type: object
                x-kubernetes-validations:
                - fieldPath: .rewards
                  message: at most one may be a model
                  rule: self.rewards.filter(r, has(r.model)).size() <= 1
                description: 'The settings of task: grpo.'
              data:
                properties:
                  train:
                    items:
                      properties:
                        source:
                          description: A file, folder or glob, the common prefix of a .bin and .idx pair, or a data set on the hub.
                          maxLength: 512
                          minLength: 1
                          type: string
                          x-kubernetes-validations:
                          - message: must be hf://org/name, pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path or a path
                            rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|[^:]*$|[^:]*:[^/]|/)')
                          - message: must not contain '..' as a folder; write the path out
                            rule: "!self.matches('(^|/)[.][.](/|$)')"
                        name:
                          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]{0,31}$
                          type: string
                          description: Of a validation set, which is then also scored by itself, as NAME/metric.
                        split:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: 'Split of a hub data set or a folder, or a slice: train[:500]. Default: train, or validation.'
                        subset:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: Subset (configuration) of a hub data set.
                        revision:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: 'Branch, tag or commit of a hub data set. Default: main.'
                        weight:
                          exclusiveMinimum: true
                          type: number
                          description: This source's share of the training examples, relative to the other weights.
                          minimum: 0
                        format:
                          enum:
                          - squad
                          - prompt-completion
                          - alpaca
                          - chat
                          - text
                          - tokens
                          - tokenized
                          type: string
                          description: "The shape of this source's rows. Default: data.format."
                        columns:
                          description: 'Column names, as ours: theirs. For example {prompt: question}.'
                          maxProperties: 64
                          type: object
                          additionalProperties:
                            maxLength: 256
                            minLength: 1
                            type: string
                        ignoreColumns:
                          items:
                            maxLength: 256
                            minLength: 1
                            type: string
                          maxItems: 64
                          type: array
                          description: Columns to leave out, by name.
                        imageFolder:
                          maxLength: 512
                          minLength: 1
                          type: string
                          x-kubernetes-validations:
                          - message: must be hf://org/name, pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path or a path
                            rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|[^:]*$|[^:]*:[^/]|/)')
                          - message: must not contain '..' as a folder; write the path out
                            rule: "!self.matches('(^|/)[.][.](/|$)')"
                          description: "What the rows' image paths are relative to. Default: the folder of each data file."
                        fileType:
                          enum:
                          - jsonl
                          - json
                          - csv
                          - tsv
                          - parquet
                          - arrow
                          - text
                          type: string
                          description: "Default: told from each file's ending."
                        delimiter:
                          maxLength: 1
                          minLength: 1
                          type: string
                          description: "Between a table's cells. Default: told from its header."
                        header:
                          items:
                            maxLength: 256
                            minLength: 1
                            type: string
                          maxItems: 1024
                          minItems: 1
                          type: array
                          description: The names of a table's columns, if it has no header line.
                        quotes:
                          type: boolean
                          description: "Whether quotes enclose a table's cells. If false, they are text. Default: true."
                        encoding:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: 'Of text files, as Python names it. Default: UTF-8.'
                      required:
                      - source
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .subset
                        message: subset applies only to an hf:// source
                        rule: "!has(self.subset) || (has(self.source) && self.source.startsWith('hf://'))"
                      - fieldPath: .revision
                        message: revision applies only to an hf:// source
                        rule: "!has(self.revision) || (has(self.source) && self.source.startsWith('hf://'))"
                      - fieldPath: .split
                        message: split applies only to a folder or an hf:// source
                        rule: "!has(self.split) || self.source.startsWith('hf://') || !self.source.matches('[.](jsonl|ndjson|json|csv|tsv|parquet|arrow|txt|md|gz|zst|bin|idx)$')"
                      - fieldPath: .fileType
                        message: fileType applies only to files, not to an hf:// source
                        rule: "!has(self.fileType) || !self.source.startsWith('hf://')"
                      - fieldPath: .delimiter
                        message: delimiter applies only to files, not to an hf:// source
                        rule: "!has(self.delimiter) || !self.source.startsWith('hf://')"
                      - fieldPath: .header
                        message: header applies only to files, not to an hf:// source
                        rule: "!has(self.header) || !self.source.startsWith('hf://')"
                      - fieldPath: .quotes
                        message: quotes applies only to files, not to an hf:// source
                        rule: "!has(self.quotes) || !self.source.startsWith('hf://')"
                      - fieldPath: .encoding
                        message: encoding applies only to files, not to an hf:// source
                        rule: "!has(self.encoding) || !self.source.startsWith('hf://')"
                    maxItems: 128
                    minItems: 1
                    type: array
                    description: What to train on.
                  validation:
                    items:
                      properties:
                        source:
                          description: A file, folder or glob, the common prefix of a .bin and .idx pair, or a data set on the hub.
                          maxLength: 512
                          minLength: 1
                          type: string
                          x-kubernetes-validations:
                          - message: must be hf://org/name, pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path or a path
                            rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|[^:]*$|[^:]*:[^/]|/)')
                          - message: must not contain '..' as a folder; write the path out
                            rule: "!self.matches('(^|/)[.][.](/|$)')"
                        name:
                          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]{0,31}$
                          type: string
                          description: Of a validation set, which is then also scored by itself, as NAME/metric.
                        split:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: 'Split of a hub data set or a folder, or a slice: train[:500]. Default: train, or validation.'
                        subset:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: Subset (configuration) of a hub data set.
                        revision:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: 'Branch, tag or commit of a hub data set. Default: main.'
                        weight:
                          exclusiveMinimum: true
                          type: number
                          description: This source's share of the training examples, relative to the other weights.
                          minimum: 0
                        format:
                          enum:
                          - squad
                          - prompt-completion
                          - alpaca
                          - chat
                          - text
                          - tokens
                          - tokenized
                          type: string
                          description: "The shape of this source's rows. Default: data.format."
                        columns:
                          description: 'Column names, as ours: theirs. For example {prompt: question}.'
                          maxProperties: 64
                          type: object
                          additionalProperties:
                            maxLength: 256
                            minLength: 1
                            type: string
                        ignoreColumns:
                          items:
                            maxLength: 256
                            minLength: 1
                            type: string
                          maxItems: 64
                          type: array
                          description: Columns to leave out, by name.
                        imageFolder:
                          maxLength: 512
                          minLength: 1
                          type: string
                          x-kubernetes-validations:
                          - message: must be hf://org/name, pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path or a path
                            rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|[^:]*$|[^:]*:[^/]|/)')
                          - message: must not contain '..' as a folder; write the path out
                            rule: "!self.matches('(^|/)[.][.](/|$)')"
                          description: "What the rows' image paths are relative to. Default: the folder of each data file."
                        fileType:
                          enum:
                          - jsonl
                          - json
                          - csv
                          - tsv
                          - parquet
                          - arrow
                          - text
                          type: string
                          description: "Default: told from each file's ending."
                        delimiter:
                          maxLength: 1
                          minLength: 1
                          type: string
                          description: "Between a table's cells. Default: told from its header."
                        header:
                          items:
                            maxLength: 256
                            minLength: 1
                            type: string
                          maxItems: 1024
                          minItems: 1
                          type: array
                          description: The names of a table's columns, if it has no header line.
                        quotes:
                          type: boolean
                          description: "Whether quotes enclose a table's cells. If false, they are text. Default: true."
                        encoding:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: 'Of text files, as Python names it. Default: UTF-8.'
                      required:
                      - source
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .subset
                        message: subset applies only to an hf:// source
                        rule: "!has(self.subset) || (has(self.source) && self.source.startsWith('hf://'))"
                      - fieldPath: .revision
                        message: revision applies only to an hf:// source
                        rule: "!has(self.revision) || (has(self.source) && self.source.startsWith('hf://'))"
                      - fieldPath: .split
                        message: split applies only to a folder or an hf:// source
                        rule: "!has(self.split) || self.source.startsWith('hf://') || !self.source.matches('[.](jsonl|ndjson|json|csv|tsv|parquet|arrow|txt|md|gz|zst|bin|idx)$')"
                      - fieldPath: .fileType
                        message: fileType applies only to files, not to an hf:// source
                        rule: "!has(self.fileType) || !self.source.startsWith('hf://')"
                      - fieldPath: .delimiter
                        message: delimiter applies only to files, not to an hf:// source
                        rule: "!has(self.delimiter) || !self.source.startsWith('hf://')"
                      - fieldPath: .header
                        message: header applies only to files, not to an hf:// source
                        rule: "!has(self.header) || !self.source.startsWith('hf://')"
                      - fieldPath: .quotes
                        message: quotes applies only to files, not to an hf:// source
                        rule: "!has(self.quotes) || !self.source.startsWith('hf://')"
                      - fieldPath: .encoding
                        message: encoding applies only to files, not to an hf:// source
                        rule: "!has(self.encoding) || !self.source.startsWith('hf://')"
                    maxItems: 128
                    minItems: 1
                    type: array
                    description: What to score the model on.
                  validationFraction:
                    exclusiveMaximum: true
                    exclusiveMinimum: true
                    type: number
                    description: Share of the training data to hold out for validation.
                    minimum: 0
                    maximum: 1
                  testFraction:
                    exclusiveMaximum: true
                    exclusiveMinimum: true
                    type: number
                    description: Share of the training data to hold out for one test of the finished model.
                    minimum: 0
                    maximum: 1
                  allowOverlap:
                    description: 'Score held-out rows even if training has them too, as in a test that a model can memorize. Default: false.'
                    type: boolean
                  fetchImageUrls:
                    description: 'Download the images that rows name by an http or https URL. Default: false.'
                    type: boolean
                  mock:
                    description: 'Pre-train on random tokens, to measure speed. Default: false.'
                    type: boolean
                  format:
                    enum:
                    - squad
                    - prompt-completion
                    - alpaca
                    - chat
                    - text
                    - tokens
                    - tokenized
                    type: string
                    description: 'The shape of a row. Default: told from the columns.'
                  chatTemplate:
                    maxLength: 65536
                    minLength: 1
                    type: string
                    description: "A Jinja chat template, or the location of its file or tokenizer. Default: the tokenizer's."
                  formatOptions:
                    description: Variables for the chat template, such as enable_thinking.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  specialTokens:
                    description: 'What a control token is when it is typed inside a message of a chat. Default: text.'
                    enum:
                    - text
                    - control
                    type: string
                  overlong:
                    enum:
                    - truncate
                    - drop
                    - error
                    type: string
                    description: "What becomes of a row longer than training.sequenceLength, or than the model's limit. Default: a stated length may cut up to 5% of the targets, and anything more is refused."
                  labels:
                    items:
                      maxLength: 256
                      minLength: 1
                      type: string
                    maxItems: 10000
                    minItems: 2
                    type: array
                    description: "A classifier's classes. Where rows have numbers, 0 is the first. Default: those that the file declares, else those of the rows."
                  problemType:
                    enum:
                    - singleLabel
                    - multiLabel
                    - regression
                    type: string
                    description: 'Whether a classifier gives a text one class, any number of them, or a number. Default: told from the labels, and refused where they could be either.'
                type: object
                x-kubernetes-validations:
                - fieldPath: .validationFraction
                  message: set validation or validationFraction, not both
                  rule: '!(has(self.validation) && has(self.validationFraction))'
                - fieldPath: .train
                  message: only validation sources take a name
                  rule: '!has(self.train) || self.train.all(s, !has(s.name))'
                - fieldPath: .train
                  message: give every source a weight, or none
                  rule: '!has(self.train) || self.train.all(s, has(s.weight)) || self.train.all(s, !has(s.weight))'
                - fieldPath: .validation
                  message: 'validation sources take no weight: each row counts once'
                  rule: '!has(self.validation) || self.validation.all(s, !has(s.weight))'
                - fieldPath: .testFraction
                  message: with validationFraction, it leaves nothing to train on
                  rule: '!has(self.testFraction) || !has(self.validationFraction) || self.testFraction + self.validationFraction < 1.0'
                description: The data to train and validate on.
              resources:
                properties:
                  nodes:
                    description: 'Number of pods. Default: 1.'
                    maximum: 4096
                    minimum: 1
                    type: integer
                  minNodes:
                    maximum: 4096
                    minimum: 1
                    type: integer
                    description: 'Go on with as few as this many pods while the others find no node, with the same batches. Default: nodes.'
                  gpu:
                    properties:
                      type:
                        enum:
                        - a100-40gb
                        - a100-80gb
                        - h100-sxm
                        - h100-pcie
                        - h100-nvl
                        - h200
                        - b200
                        - gb200
                        - l40s
                        - l4
                        - a10g
                        - t4
                        - rtx-4090
                        - rtx-5090
                        - rtx-a6000
                        - rtx-6000-ada
                        - rtx-pro-6000
                        type: string
                        description: 'Run only on nodes with this card. Default: any NVIDIA GPU.'
                      profile:
                        maxLength: 63
                        minLength: 1
                        type: string
                        description: "In place of type: a MIG profile such as 3g.40gb, or a card that the cluster's admin has named."
                      perNode:
                        description: 'GPUs, and so ranks, in each pod. Default: 1.'
                        maximum: 72
                        minimum: 1
                        type: integer
                      memory:
                        minimum: 0
                        pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|M|G|T|Ki|Mi|Gi|Ti)?$
                        x-kubernetes-int-or-string: true
                        description: "Usable memory of each GPU, to plan for. Default: the type's."
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .profile
                      message: set type or profile, not both
                      rule: '!(has(self.type) && has(self.profile))'
                    description: Left out, the job trains on CPU with one rank per node.
                  cpu:
                    minimum: 0
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|M|G|T|Ki|Mi|Gi|Ti)?$
                    x-kubernetes-int-or-string: true
                    description: 'CPU request of each pod. Default: a core per rank; a quarter for a CPU job of unknown size.'
                  memory:
                    minimum: 0
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|M|G|T|Ki|Mi|Gi|Ti)?$
                    x-kubernetes-int-or-string: true
                    description: 'Memory request and limit of each pod. Default: the planned need as request, and no limit unless the namespace asks for one.'
                  extra:
                    description: Other resources of each pod, such as rdma/ib.
                    type: object
                    additionalProperties:
                      minimum: 0
                      pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|M|G|T|Ki|Mi|Gi|Ti)?$
                      x-kubernetes-int-or-string: true
                type: object
                x-kubernetes-validations:
                - fieldPath: .minNodes
                  message: it cannot be more than nodes
                  rule: '!has(self.minNodes) || self.minNodes <= (has(self.nodes) ? self.nodes : 1)'
                description: Nodes, GPUs, CPU and memory.
              parallelism:
                properties:
                  engine:
                    enum:
                    - fsdp2
                    - megatron
                    type: string
                    description: 'What spreads the model over the ranks. Default: planned, and then kept for the run.'
                  tensor:
                    maximum: 4096
                    minimum: 1
                    type: integer
                    description: "Ranks that share each layer's matrices. Default: planned."
                  pipeline:
                    maximum: 4096
                    minimum: 1
                    type: integer
                    description: 'Stages that the layers are split into (megatron). Default: planned.'
                  virtualPipeline:
                    maximum: 4096
                    minimum: 1
                    type: integer
                    description: 'Interleaved chunks of layers in each pipeline stage (megatron). Default: 1.'
                  context:
                    maximum: 4096
                    minimum: 1
                    type: integer
                    description: 'Ranks that share each sequence. Default: planned on fsdp2, and 1 on megatron.'
                  expert:
                    maximum: 4096
                    minimum: 1
                    type: integer
                    description: "Ranks that share out each layer's experts (fsdp2). Default: planned."
                  sequence:
                    type: boolean
                    description: 'Split norms and dropout over the tensor ranks too (megatron). Default: on with tensor.'
                  replicate:
                    maximum: 4096
                    minimum: 1
                    type: integer
                    description: 'Copies of the sharded model, so that gathers stay in a smaller group (fsdp2). Default: planned.'
                  keepGathered:
                    type: boolean
                    description: 'Gather the weights and reduce the gradients once a step, not in every micro-batch (fsdp2). Faster, but each GPU holds a whole copy of both. Default: planned.'
                type: object
                description: How the work is split over ranks.
              training:
                properties:
                  maxSteps:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: Optimizer steps to train for. Raise it to train on.
                  epochs:
                    maximum: 100000
                    minimum: 1
                    type: integer
                    description: 'Passes over the training data. Default: 1, unless maxSteps is set.'
                  globalBatchSize:
                    description: 'Examples per optimizer step, over all ranks. A pair, a chat, or a prompt with its answers is one. Default: 32.'
                    maximum: 1048576
                    minimum: 1
                    type: integer
                  microBatchSize:
                    maximum: 1048576
                    minimum: 1
                    type: integer
                    description: 'Examples per forward pass on one rank; with packing, tokens for this many full-length ones. It changes memory and speed, never the result. Default: planned.'
                  sequenceLength:
                    maximum: 16777216
                    minimum: 2
                    type: integer
                    description: "Most tokens in an example. Default: enough for the longest row, up to the model's limit; in pre-training, 2048."
                  precision:
                    enum:
                    - fp32
                    - bf16-mixed
                    - fp16-mixed
                    - fp8-mixed
                    type: string
                    description: 'Number format. Default: bf16-mixed on GPUs, fp16-mixed on those without bf16, fp32 on CPU.'
                  lossScale:
                    properties:
                      initial:
                        description: 'The first scale. It halves at each overflow. Default: 65536.0.'
                        maximum: 1099511627776.0
                        minimum: 1
                        type: number
                      growthInterval:
                        description: 'Steps without an overflow after which it doubles. Default: 1000.'
                        maximum: 1000000000
                        minimum: 1
                        type: integer
                    type: object
                    description: 'Loss scaling, for precision: fp16-mixed.'
                  activationCheckpointing:
                    enum:
                    - none
                    - selective
                    - full
                    - offloaded
                    type: string
                    description: "What to recompute in the backward pass to save memory. offloaded (fsdp2) is full, with each block's input in host memory and its MLP run in chunks. Default: planned."
                  packing:
                    type: boolean
                    description: 'Concatenate examples in place of padding them. Default: on, where the model allows it.'
                  sharePrefixes:
                    type: boolean
                    description: 'Compute once the tokens that examples begin with in common. Default: on, where it is exact.'
                  compile:
                    type: boolean
                    description: 'Compile each block; on Megatron, its fused operations. Default: on with GPUs, off on CPU.'
                  vision:
                    description: 'Whether the vision tower and its projector are tuned too; with lora, by adapters. Default: frozen.'
                    enum:
                    - frozen
                    - train
                    type: string
                  imageCache:
                    description: 'Disk on each node for what a frozen tower makes of the images. 0 keeps nothing. Default: 8Gi.'
                    minimum: 0
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|M|G|T|Ki|Mi|Gi|Ti)?$
                    x-kubernetes-int-or-string: true
                  seed:
                    description: 'Seeds the order of examples, dropout and random weights. Default: 42.'
                    maximum: 4294967295
                    minimum: 0
                    type: integer
                type: object
                x-kubernetes-validations:
                - fieldPath: .epochs
                  message: set maxSteps or epochs, not both
                  rule: '!(has(self.maxSteps) && has(self.epochs))'
                - fieldPath: .lossScale
                  message: 'it needs precision: fp16-mixed'
                  rule: "!has(self.lossScale) || (has(self.precision) && self.precision == 'fp16-mixed')"
                description: Length of the run, batch sizes and precision.
              optimizer:
                properties:
                  name:
                    description: "The algorithm. adamw8bit keeps its moments in 8 bits. muon updates the blocks' matrices, and leaves the rest to AdamW. Both need fsdp2. Default: adamw."
                    enum:
                    - adamw
                    - adamw8bit
                    - muon
                    type: string
                  offload:
                    type: boolean
                    description: "Keep the optimizer's state in host memory (fsdp2). It changes memory and speed, never the result. Default: only if the job does not fit otherwise."
                  learningRate:
                    exclusiveMinimum: true
                    type: number
                    description: 'Peak learning rate. Default: 5e-6, or 1e-4 on a frozen model; for preference and grpo 1e-6 or 1e-5; for classify 2e-5 or 2e-4; 3e-4 for pre-training from random weights.'
                    minimum: 0
                  minLearningRate:
                    minimum: 0
                    type: number
                    description: 'Learning rate at the end of the decay. Default: a tenth of the peak.'
                  schedule:
                    description: 'Shape of the decay. Default: cosine.'
                    enum:
                    - cosine
                    - linear
                    - constant
                    type: string
                  warmupSteps:
                    maximum: 1000000000
                    minimum: 0
                    type: integer
                    description: Steps of linear warm-up.
                  warmupFraction:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: 'Warm-up as a share of decaySteps. Default: 0.05, up to 2,000 steps.'
                  decaySteps:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: 'The step at which the decay ends. Default: the last.'
                  betas:
                    description: "Adam's two decay rates. Default: [0.9, 0.95]."
                    items:
                      exclusiveMaximum: true
                      minimum: 0
                      type: number
                      maximum: 1
                    maxItems: 2
                    minItems: 2
                    type: array
                  epsilon:
                    description: "Adam's epsilon. Default: 1e-08."
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  weightDecay:
                    description: 'Decoupled weight decay; biases and norms get none. Default: 0.1.'
                    minimum: 0
                    type: number
                  gradientClip:
                    description: 'Largest global gradient norm; 0 turns clipping off. Default: 1.0.'
                    minimum: 0
                    type: number
                type: object
                x-kubernetes-validations:
                - fieldPath: .warmupFraction
                  message: set warmupSteps or warmupFraction, not both
                  rule: '!(has(self.warmupSteps) && has(self.warmupFraction))'
                - fieldPath: .minLearningRate
                  message: needs a learningRate that is at least as high
                  rule: '!has(self.minLearningRate) || self.minLearningRate == 0.0 || (has(self.learningRate) && self.minLearningRate <= self.learningRate)'
                description: The optimizer and its schedule.
              evaluation:
                properties:
                  task:
                    enum:
                    - sft
                    - pretrain
                    - preference
                    - distill
                    - classify
                    - reward
                    - embed
                    - grpo
                    type: string
                    description: 'For task: evaluate, whose rows and metrics to use. Default: told from the model and the rows.'
                  everySteps:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: "Steps between validations. Default: each epoch's end. The last step is always validated."
                  earlyStopping:
                    properties:
                      patienceEvaluations:
                        description: 'Stop after this many validations without improvement. Default: 3.'
                        minimum: 1
                        type: integer
                      minDelta:
                        description: 'A smaller fall of the validation loss is no improvement. Default: 0.0.'
                        minimum: 0
                        type: number
                    type: object
                    description: Finish once the validation loss stops falling.
                  maxExamples:
                    minimum: 1
                    type: integer
                    description: 'Validate, and test, on this many examples only. Default: all.'
                  generate:
                    properties:
                      metrics:
                        description: 'What to score the answers by, each from 0 to 100. Default: ["exactMatch", "f1"].'
                        items:
                          enum:
                          - exactMatch
                          - f1
                          - rougeL
                          - toolCall
                          - validJson
                          - math
                          - choice
                          type: string
                        maxItems: 7
                        type: array
                      functions:
                        items:
                          maxLength: 512
                          minLength: 1
                          type: string
                          x-kubernetes-validations:
                          - message: must be a file on a claim, in a bucket or at a path, and a function in it, as in pvc://claim/rewards.py:name
                            rule: self.matches('^((pvc://[a-z0-9][a-z0-9.-]*/|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*/)?[^:]+[.]py:[A-Za-z_][A-Za-z0-9_]*$)')
                          - message: must not contain '..' as a folder; write the path out
                            rule: "!self.matches('(^|/)[.][.](/|$)')"
                        maxItems: 8
                        minItems: 1
                        type: array
                        description: Your own scorers, as LOCATION/file.py:name, in the form of a reward function. Each one's score is the mean of what it returns.
                      functionTimeout:
                        description: 'The most time that a function may take for one answer. Default: 5m.'
                        pattern: ^([0-9]{1,5}[dhms]){1,4}$
                        type: string
                      maxExamples:
                        description: 'The most held-out rows to answer, of each named set. Default: 200.'
                        maximum: 20000
                        minimum: 1
                        type: integer
                      maxNewTokens:
                        maximum: 65536
                        minimum: 1
                        type: integer
                        description: 'The most tokens of an answer. Default: 1.5 times the longest expected one, and at least 128.'
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .metrics
                      message: name a metric, or set functions
                      rule: '!has(self.metrics) || self.metrics.size() > 0 || has(self.functions)'
                    description: Answer held-out rows before and after training, and score that.
                  require:
                    maxProperties: 32
                    minProperties: 1
                    type: object
                    description: For each score, what it must reach. A model that misses one is kept, but the job fails, and nothing is published.
                    additionalProperties:
                      properties:
                        atLeast:
                          type: number
                          description: The lowest score that passes.
                        atMost:
                          type: number
                          description: The highest score that passes.
                        better:
                          description: 'It must surely be better than before training, by its 95% interval. Default: false.'
                          type: boolean
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .atLeast
                        message: 'set atLeast, atMost or better: true'
                        rule: has(self.atLeast) || has(self.atMost) || (has(self.better) && self.better)
                      - fieldPath: .atMost
                        message: it is below atLeast, so no score could pass
                        rule: '!has(self.atLeast) || !has(self.atMost) || self.atLeast <= self.atMost'
                type: object
                description: What to score, when, and what it must reach.
              sweep:
                properties:
                  parameters:
                    description: "For each field's path, its values, as in {optimizer.learningRate: [1e-4, 1e-3]}. Each combination is a trial, up to 64."
                    maxProperties: 16
                    minProperties: 1
                    type: object
                    additionalProperties:
                      items:
                        x-kubernetes-preserve-unknown-fields: true
                      minItems: 1
                      type: array
                  metric:
                    maxLength: 128
                    minLength: 1
                    type: string
                    description: "The score that decides. Default: the validation loss; reward for grpo; rewardAccuracy or hardLoss where the trials' losses differ in kind."
                  stopEarly:
                    description: 'Successive halving: at up to three points of the run, only the better half goes on. Default: true.'
                    type: boolean
                required:
                - parameters
                type: object
                description: Train with several settings, and keep the best result.
              checkpoints:
                properties:
                  enabled:
                    description: 'Whether to save at all. Without checkpoints a restart begins at step 0. Default: true.'
                    type: boolean
                  everySteps:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: Steps between checkpoints.
                  interval:
                    pattern: ^([0-9]{1,5}[dhms]){1,4}$
                    type: string
                    description: 'Time between checkpoints. Default: 15m, unless everySteps is set.'
                  background:
                    description: 'Write while training goes on, from a copy in host memory. Default: true.'
                    type: boolean
                  keepLast:
                    description: 'How many of the newest checkpoints to keep. Default: 2.'
                    minimum: 1
                    type: integer
                  keepBest:
                    description: 'How many of those with the lowest validation loss to keep besides. Default: 0.'
                    minimum: 0
                    type: integer
                type: object
                description: When to save, and what to keep.
              output:
                properties:
                  location:
                    description: The folder for the model, checkpoints and metrics.
                    maxLength: 512
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - message: must be pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path or a path
                      rule: self.matches('^(pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)|(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/|$)|[^:]*$|[^:]*:[^/]|/)')
                    - message: must not contain '..' as a folder; write the path out
                      rule: "!self.matches('(^|/)[.][.](/|$)')"
                  export:
                    description: "Which weights make the model: the last step's, or those with the lowest validation loss. Default: last."
                    enum:
                    - last
                    - best
                    type: string
                  publish:
                    maxLength: 512
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - message: must be hf://org/name
                      rule: self.matches('^(hf://[A-Za-z0-9][A-Za-z0-9_.-]*/[A-Za-z0-9_][A-Za-z0-9_.-]*/?$)')
                    - message: must not contain '..' as a folder; write the path out
                      rule: "!self.matches('(^|/)[.][.](/|$)')"
                    description: A hub repository to upload the result to. Needs HF_TOKEN.
                  visibility:
                    description: 'Of that repository. Default: private.'
                    enum:
                    - private
                    - public
                    type: string
                required:
                - location
                type: object
                description: Where the results go.
              profiling:
                properties:
                  tool:
                    description: "torch's profiler, or Nsight Systems (GPUs only). Default: torch."
                    enum:
                    - torch
                    - nsys
                    type: string
                  startStep:
                    description: 'The first step to record, on rank 0. Default: 5.'
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                  endStep:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: 'The last step to record. Default: the one after startStep.'
                  memorySnapshot:
                    description: 'Record GPU allocations with their stacks, for a snapshot at endStep or when memory runs out. Default: false.'
                    type: boolean
                type: object
                x-kubernetes-validations:
                - fieldPath: .endStep
                  message: must not come before startStep
                  rule: '!has(self.endStep) || self.endStep >= (has(self.startStep) ? self.startStep : 5)'
                description: Record a few steps in the output's profiles/ folder.
              tracking:
                properties:
                  mlflow:
                    properties:
                      uri:
                        maxLength: 512
                        pattern: ^https?://[^@?\s]+$
                        type: string
                        description: 'The server, without credentials: give those in envFrom. Default: MLFLOW_TRACKING_URI.'
                      experiment:
                        description: 'It is created if need be. Default: trainmaster.'
                        maxLength: 256
                        minLength: 1
                        type: string
                      name:
                        maxLength: 128
                        type: string
                        description: "The run's name. Default: the output folder's."
                    type: object
                    description: Log to an MLflow server.
                  wandb:
                    properties:
                      project:
                        description: The project.
                        maxLength: 128
                        minLength: 1
                        type: string
                      entity:
                        maxLength: 128
                        type: string
                        description: "The team or user. Default: the API key's."
                      name:
                        maxLength: 128
                        type: string
                        description: "The run's name. Default: the output folder's."
                    required:
                    - project
                    type: object
                    description: Log to Weights & Biases. Needs WANDB_API_KEY, or WANDB_MODE=offline.
                type: object
                description: Where metrics go besides TensorBoard.
              runPolicy:
                properties:
                  launcher:
                    description: 'The kind of child. In a queue, auto is the first of job, jobset and pytorchjob that Kueue manages. Elsewhere it is a PyTorchJob where the cluster can run one, or else an Indexed Job. Default: auto.'
                    enum:
                    - auto
                    - pytorchjob
                    - job
                    - jobset
                    type: string
                  prepare:
                    description: "Check the job and tokenize its data in a pod without GPUs first. auto does so for a GPU job, as far as no volume would be taken away from the GPUs' nodes. Default: auto."
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                  suspend:
                    description: 'Save, stop and release the pods until this is false again. Default: false.'
                    type: boolean
                  backoffLimit:
                    description: 'Retries after a fault. Preemptions are not counted. Default: 3.'
                    maximum: 1000
                    minimum: 0
                    type: integer
                  activeDeadline:
                    pattern: ^([0-9]{1,5}[dhms]){1,4}$
                    type: string
                    description: Fail once the job's attempts have run this long in all. Time in a queue is not counted.
                  startTimeout:
                    description: "Fail if an attempt's pods have not all started in this time. Default: 1h."
                    pattern: ^([0-9]{1,5}[dhms]){1,4}$
                    type: string
                  startErrorTimeout:
                    description: 'Fail if the kubelet has been unable to start a pod for this long, as with a wrong image or a missing Secret. A spec whose pods have run before waits for startTimeout. 0s turns it off. Default: 5m.'
                    pattern: ^([0-9]{1,5}[dhms]){1,4}$
                    type: string
                  partialStartTimeout:
                    description: 'Outside a queue, release the pods that have a node and try again, if the others have found none in this time. 0s turns it off. Default: 2m.'
                    pattern: ^([0-9]{1,5}[dhms]){1,4}$
                    type: string
                  stallTimeout:
                    description: 'End ranks that have not finished a micro-batch in this time. Loading, compiling and saving get six times as long, and never stall while they read or write. 0s turns it off. Default: 10m.'
                    pattern: ^([0-9]{1,5}[dhms]){1,4}$
                    type: string
                  restartsInPlace:
                    description: 'Restarts of crashed or stalled ranks within the same pods, since the last checkpoint. They do not count against backoffLimit. Default: 2.'
                    maximum: 1000
                    minimum: 0
                    type: integer
                  gracePeriod:
                    description: 'Time that a pod is given to save when it is stopped. Default: 2m.'
                    pattern: ^([0-9]{1,5}[dhms]){1,4}$
                    type: string
                  ttlAfterFinished:
                    pattern: ^([0-9]{1,5}[dhms]){1,4}$
                    type: string
                    description: Delete the finished pods after this long. The TrainingJob and its output stay.
                type: object
                description: Launcher, retries and time limits.
              image:
                minLength: 1
                type: string
                description: "The trainer image. Default: the operator's setting."
              env:
                description: Environment variables of the trainer.
                items:
                  properties:
                    name:
                      description: The variable's name.
                      maxLength: 256
                      minLength: 1
                      type: string
                    value:
                      type: string
                      description: Its value.
                    valueFrom:
                      type: object
                      description: Where its value comes from, as in a pod.
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - fieldPath: .valueFrom
                    message: set value or valueFrom, not both
                    rule: '!(has(self.value) && has(self.valueFrom))'
                maxItems: 256
                type: array
              envFrom:
                description: Secrets and ConfigMaps to take variables from.
                items:
                  properties:
                    secretRef:
                      properties:
                        name:
                          description: Its name, in the job's namespace.
                          maxLength: 253
                          minLength: 1
                          type: string
                        optional:
                          type: boolean
                          description: Start even if it does not exist.
                      required:
                      - name
                      type: object
                      description: A Secret whose keys become variables.
                    configMapRef:
                      properties:
                        name:
                          description: Its name, in the job's namespace.
                          maxLength: 253
                          minLength: 1
                          type: string
                        optional:
                          type: boolean
                          description: Start even if it does not exist.
                      required:
                      - name
                      type: object
                      description: A ConfigMap whose keys become variables.
                    prefix:
                      type: string
                      description: Put before each variable's name.
                  type: object
                  x-kubernetes-validations:
                  - fieldPath: .configMapRef
                    message: set secretRef or configMapRef, not both
                    rule: '!(has(self.secretRef) && has(self.configMapRef))'
                maxItems: 64
                type: array
              podTemplate:
                properties:
                  metadata:
                    properties:
                      labels:
                        description: Labels of each pod.
                        type: object
                        additionalProperties:
                          type: string
                      annotations:
                        description: Annotations of each pod.
                        type: object
                        additionalProperties:
                          type: string
                    type: object
                    description: Labels and annotations.
                  spec:
                    description: A partial pod spec. The trainer's container is named pytorch.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: Merged into each training pod.
              preparation:
                properties:
                  cpu:
                    minimum: 0
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|M|G|T|Ki|Mi|Gi|Ti)?$
                    x-kubernetes-int-or-string: true
                    description: 'Its CPU request. It tokenizes with a worker for each core. Default: a quarter of a core.'
                  memory:
                    minimum: 0
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|M|G|T|Ki|Mi|Gi|Ti)?$
                    x-kubernetes-int-or-string: true
                    description: 'Its memory request and limit. Default: 1 GiB for each worker as request, and no limit unless the namespace asks for one.'
                  nodeSelector:
                    description: Labels that its node must have.
                    type: object
                    additionalProperties:
                      type: string
                type: object
                description: The pod without GPUs that checks and tokenizes first.
            required:
            - model
            - data
            - output
            type: object
            x-kubernetes-validations:
            - fieldPath: .promptLearning
              message: 'task: prompt-learning and promptLearning go together'
              rule: has(self.promptLearning) == (has(self.task) && self.task == 'prompt-learning')
            - fieldPath: .preference
              message: 'it needs task: preference'
              rule: "!has(self.preference) || (has(self.task) && self.task in ['preference', 'evaluate'])"
            - fieldPath: .distillation
              message: 'task: distill and distillation go together'
              rule: (has(self.task) && self.task == 'evaluate') || has(self.distillation) == (has(self.task) && self.task == 'distill')
            - fieldPath: .grpo
              message: 'task: grpo and grpo go together'
              rule: (has(self.task) && self.task == 'evaluate') || has(self.grpo) == (has(self.task) && self.task == 'grpo')
            - fieldPath: .data.train
              message: set either train or mock
              rule: (has(self.task) && self.task == 'evaluate') || has(self.data.train) != (has(self.data.mock) && self.data.mock)
            - fieldPath: .data.validation
              message: 'task: evaluate scores data.validation, and takes neither train nor testFraction'
              rule: "!(has(self.task) && self.task == 'evaluate') || (has(self.data.validation) && !has(self.data.train) && !has(self.data.testFraction))"
            - fieldPath: .evaluation.task
              message: 'it needs task: evaluate'
              rule: (has(self.task) && self.task == 'evaluate') || !has(self.evaluation) || !has(self.evaluation.task)
            - fieldPath: .sweep
              message: a sweep trains, and compares its trials on data.validation or data.validationFraction
              rule: "!has(self.sweep) || (!(has(self.task) && self.task == 'evaluate') && (has(self.data.validation) || has(self.data.validationFraction)))"
            - fieldPath: .sweep.stopEarly
              message: trials go on from their checkpoints. Enable those, or set this to false
              rule: '!has(self.sweep) || (has(self.sweep.stopEarly) && !self.sweep.stopEarly) || !has(self.checkpoints) || !has(self.checkpoints.enabled) || self.checkpoints.enabled'
            - fieldPath: .lora
              message: set promptLearning or lora, not both
              rule: '!(has(self.promptLearning) && has(self.lora))'
            - fieldPath: .data.mock
              message: 'mock data needs task: pretrain and training.maxSteps'
              rule: "!has(self.data.mock) || !self.data.mock || (has(self.task) && self.task == 'pretrain' && has(self.training) && has(self.training.maxSteps))"
            - fieldPath: .training.precision
              message: a t4 has no bf16; use fp16-mixed
              rule: "!(has(self.resources) && has(self.resources.gpu) && has(self.resources.gpu.type) && self.resources.gpu.type == 't4' && has(self.training) && has(self.training.precision) && self.training.precision == 'bf16-mixed')"
            - fieldPath: .evaluation.everySteps
              message: there is nothing to validate on; set data.validation or data.validationFraction
              rule: '!(has(self.evaluation) && has(self.evaluation.everySteps)) || has(self.data.validation) || has(self.data.validationFraction)'
            - fieldPath: .evaluation.earlyStopping
              message: there is nothing to validate on; set data.validation or data.validationFraction
              rule: '!(has(self.evaluation) && has(self.evaluation.earlyStopping)) || has(self.data.validation) || has(self.data.validationFraction)'
            - fieldPath: .evaluation.generate
              message: there is nothing to validate on; set data.validation or data.validationFraction
              rule: '!(has(self.evaluation) && has(self.evaluation.generate)) || has(self.data.validation) || has(self.data.validationFraction)'
            - fieldPath: .evaluation.require
              message: there is nothing to validate on; set data.validation or data.validationFraction
              rule: '!(has(self.evaluation) && has(self.evaluation.require)) || has(self.data.validation) || has(self.data.validationFraction)'
            - fieldPath: .checkpoints.keepBest
              message: there is nothing to validate on; set data.validation or data.validationFraction
              rule: '!(has(self.checkpoints) && has(self.checkpoints.keepBest) && self.checkpoints.keepBest > 0) || has(self.data.validation) || has(self.data.validationFraction)'
            - fieldPath: .output.export
              message: there is nothing to validate on; set data.validation or data.validationFraction
              rule: "!(has(self.output) && has(self.output.export) && self.output.export == 'best') || has(self.data.validation) || has(self.data.validationFraction)"
            - fieldPath: .output.export
              message: the best weights are read from a checkpoint, so checkpoints must be enabled
              rule: "!has(self.output.export) || self.output.export != 'best' || !has(self.checkpoints) || !has(self.checkpoints.enabled) || self.checkpoints.enabled"
            description: What to train, on what, and where the result goes.
          status:
            properties:
              plan:
                properties:
                  engine:
                    description: The engine.
                    maxLength: 64
                    type: string
                  gpus:
                    description: GPUs over all nodes.
                    minimum: 0
                    type: integer
                  dataParallel:
                    description: Groups of ranks that see different examples.
                    minimum: 0
                    type: integer
                  tensor:
                    description: Tensor-parallel size.
                    minimum: 0
                    type: integer
                  pipeline:
                    description: Pipeline stages.
                    minimum: 0
                    type: integer
                  virtualPipeline:
                    description: Chunks in each stage.
                    minimum: 0
                    type: integer
                  context:
                    description: Context-parallel size.
                    minimum: 0
                    type: integer
                  expert:
                    description: Expert-parallel size.
                    minimum: 0
                    type: integer
                  sequence:
                    description: Whether sequence parallelism is on.
                    type: boolean
                  replicate:
                    description: Copies of the sharded model.
                    minimum: 0
                    type: integer
                  keepGathered:
                    description: Whether weights stay gathered throughout a step.
                    type: boolean
                  offloadOptimizer:
                    description: Whether the optimizer's state is in host memory.
                    type: boolean
                  sequenceLength:
                    minimum: 0
                    type: integer
                    description: Tokens in a full-length example. Unless it is stated, 2048 until the data has been read.
                  microBatchSize:
                    description: Full-length examples per forward pass.
                    minimum: 0
                    type: integer
                  precision:
                    description: Number format.
                    maxLength: 64
                    type: string
                  activationCheckpointing:
                    description: What is recomputed in the backward pass.
                    maxLength: 64
                    type: string
                  compiled:
                    type: boolean
                    description: Whether the model is compiled.
                  sharePrefixes:
                    type: boolean
                    description: Whether tokens that examples share are computed once.
                  whyNotShared:
                    maxLength: 600
                    type: string
                    description: If they are not, the reason.
                  rollouts:
                    properties:
                      rowsAtOnce:
                        minimum: 0
                        type: integer
                        description: Rows whose answers a rank writes together, without vLLM.
                      gpus:
                        minimum: 0
                        type: integer
                        description: GPUs that run vLLM, over all nodes.
                      tensor:
                        minimum: 0
                        type: integer
                        description: How many of them share each copy of the model.
                      memoryPerGpu:
                        maxLength: 64
                        type: string
                        description: The least that each of them needs.
                    type: object
                    description: 'How the answers of task: grpo are written.'
                  variables:
                    maxProperties: 8
                    type: object
                    description: Environment variables that this layout needs. The job's own env overrides them.
                    additionalProperties:
                      maxLength: 64
                      type: string
                  nodeCounts:
                    items:
                      minimum: 0
                      type: integer
                    maxItems: 256
                    type: array
                    description: The numbers of nodes, from resources.minNodes up, on which it can run.
                  checked:
                    type: boolean
                    description: Whether its memory could be estimated, and so its fit checked.
                  why:
                    maxLength: 600
                    type: string
                    description: Why this layout was chosen.
                  stepsDown:
                    minimum: 0
                    type: integer
                    description: How often it was made smaller because memory ran out.
                  images:
                    minimum: 0
                    type: integer
                    description: Distinct images in the rows.
                  parameters:
                    minimum: 0
                    type: integer
                    description: Of the model. This and the rest need a known architecture.
                  trainedParameters:
                    minimum: 0
                    type: integer
                    description: Those that get gradients.
                  memoryPerGpu:
                    maxLength: 64
                    type: string
                    description: Estimated peak of the fullest rank.
                  memoryAvailable:
                    maxLength: 64
                    type: string
                    description: What a rank has, if that is known.
                  memoryBytes:
                    properties:
                      weights:
                        description: This rank's share of the weights.
                        minimum: 0
                        type: integer
                      gradients:
                        description: Gradients that exist at the peak.
                        minimum: 0
                        type: integer
                      optimizer:
                        description: Adam's moments, and on Megatron the fp32 masters.
                        minimum: 0
                        type: integer
                      activations:
                        description: What is kept for the backward pass, or the keys and values of sampling.
                        minimum: 0
                        type: integer
                      logits:
                        description: One chunk of them, with its gradient.
                        minimum: 0
                        type: integer
                      gathered:
                        description: Whole layers that FSDP2 has gathered.
                        minimum: 0
                        type: integer
                      buffers:
                        description: Gradients on their way to be summed or reduced.
                        minimum: 0
                        type: integer
                      context:
                        description: An allowance for CUDA and NCCL, or on CPU for the process.
                        minimum: 0
                        type: integer
                    required:
                    - weights
                    - gradients
                    - optimizer
                    - activations
                    - logits
                    - gathered
                    - buffers
                    - context
                    type: object
                    description: The peak, by what holds it.
                  reservedBytes:
                    minimum: 0
                    type: integer
                    description: The peak with what a GPU's allocator keeps in its cache.
                  hostMemory:
                    maxLength: 64
                    type: string
                    description: Estimated need of each pod.
                  pinnedMemory:
                    maxLength: 64
                    type: string
                    description: The part of that which is pinned, to save or offload.
                  checkpointSize:
                    maxLength: 64
                    type: string
                    description: Of one checkpoint.
                  disk:
                    maxLength: 64
                    type: string
                    description: The most that checkpoints and model take in the output.
                  downloadBytes:
                    minimum: 0
                    type: integer
                    description: Weights that each pod fetches, as preparation found them.
                  saveTime:
                    maxLength: 64
                    type: string
                    description: For one checkpoint, if each node writes 500 MB/s.
                  saveFitsGracePeriod:
                    type: boolean
                    description: Whether that is less than runPolicy.gracePeriod.
                  steps:
                    minimum: 0
                    type: integer
                    description: Of the whole run. For one in epochs, known once the rows are read.
                  examples:
                    minimum: 0
                    type: integer
                    description: That those steps draw.
                  epochExamples:
                    minimum: 0
                    type: integer
                    description: In one pass over the rows that are trained on.
                  tokens:
                    minimum: 0
                    type: integer
                    description: 'In those steps, once the rows are read. Unknown for task: grpo.'
                  tokensExact:
                    type: boolean
                    description: Whether they were counted, and not scaled up from a part.
                  estimatedTime:
                    maxLength: 64
                    type: string
                    description: Rough time of those steps. Until the rows are read, every example is taken to be full.
                  gpuHours:
                    type: number
                    description: That time on all the GPUs.
                required:
                - engine
                - gpus
                - dataParallel
                - microBatchSize
                - precision
                - activationCheckpointing
                type: object
                description: How the job is laid out.
              progress:
                properties:
                  step:
                    description: The last finished step.
                    minimum: 0
                    type: integer
                  maxSteps:
                    description: The step at which the run ends.
                    minimum: 0
                    type: integer
                  loss:
                    type: number
                    description: Training loss of the last step.
                  validationLoss:
                    type: number
                    description: The latest validation loss.
                  testLoss:
                    type: number
                    description: The finished model's loss on data.testFraction.
                  metrics:
                    maxProperties: 32
                    type: object
                    description: The latest of the task's other metrics, by their names in metrics.jsonl.
                    additionalProperties:
                      type: number
                  tokensPerSecond:
                    minimum: 0
                    type: integer
                    description: Real tokens, over all ranks and recent steps.
                  sharedTokens:
                    type: number
                    description: The share of those that needed no computing of their own.
                  mfu:
                    type: number
                    description: The model's FLOP/s as a share of the GPUs' bf16 peak.
                  stepSeconds:
                    type: number
                    description: Mean time of the recent steps.
                  dataWaitSeconds:
                    type: number
                    description: The part of that time that rank 0 waited for data.
                  peakMemoryBytes:
                    minimum: 0
                    type: integer
                    description: The most that rank 0 has held, on its GPU if it has one.
                  trainedSeconds:
                    type: number
                    description: Time that this job spent on the steps up to this one.
                  eta:
                    maxLength: 64
                    type: string
                    description: Time left at the recent pace.
                required:
                - step
                - maxSteps
                type: object
                description: How far training has come.
              checkpoints:
                properties:
                  latest:
                    properties:
                      step:
                        description: The step after which it was saved.
                        minimum: 0
                        type: integer
                      location:
                        description: Its folder.
                        maxLength: 600
                        type: string
                      validationLoss:
                        type: number
                        description: If it was validated at that step.
                      savedAt:
                        format: date-time
                        type: string
                        description: When its step had finished.
                    required:
                    - step
                    - location
                    type: object
                    description: Where the next attempt would resume.
                  best:
                    properties:
                      step:
                        description: The step after which it was saved.
                        minimum: 0
                        type: integer
                      location:
                        description: Its folder.
                        maxLength: 600
                        type: string
                      validationLoss:
                        type: number
                        description: If it was validated at that step.
                      savedAt:
                        format: date-time
                        type: string
                        description: When its step had finished.
                    required:
                    - step
                    - location
                    type: object
                    description: The kept one with the lowest validation loss.
                type: object
                description: Committed checkpoints.
              data:
                properties:
                  train:
                    properties:
                      kept:
                        description: Rows that are used, cut ones included.
                        minimum: 0
                        type: integer
                      truncated:
                        description: Rows cut to training.sequenceLength.
                        minimum: 0
                        type: integer
                      dropped:
                        description: Rows left out.
                        minimum: 0
                        type: integer
                    type: object
                    description: Rows of data.train.
                  validation:
                    properties:
                      kept:
                        description: Rows that are used, cut ones included.
                        minimum: 0
                        type: integer
                      truncated:
                        description: Rows cut to training.sequenceLength.
                        minimum: 0
                        type: integer
                      dropped:
                        description: Rows left out.
                        minimum: 0
                        type: integer
                    type: object
                    description: Rows of data.validation.
                type: object
                description: What became of the rows.
              warnings:
                items:
                  maxLength: 1500
                  type: string
                maxItems: 8
                type: array
                description: What deserves a look, but stops nothing.
              lostSteps:
                minimum: 0
                type: integer
                description: Finished steps that had to be done again after faults.
              model:
                maxLength: 600
                type: string
                description: The trained model or adapter, once it is committed.
              commits:
                properties:
                  model:
                    maxLength: 64
                    type: string
                    description: Identifies the weights in model/.
                  adapter:
                    maxLength: 64
                    type: string
                    description: Identifies the weights in adapter/.
                  base:
                    maxLength: 64
                    type: string
                    description: The commit of the hub model that it was trained from.
                type: object
                description: What jobs that name this one pin.
              sweep:
                properties:
                  trials:
                    description: How many there are.
                    minimum: 0
                    type: integer
                  left:
                    description: Those that have been neither stopped nor lost.
                    minimum: 0
                    type: integer
                  running:
                    minimum: 0
                    type: integer
                    description: The one that progress and checkpoints describe.
                  best:
                    minimum: 0
                    type: integer
                    description: The winner, once there is one.
                  settings:
                    maxLength: 600
                    type: string
                    description: The settings of the one that runs, or of the winner.
                  otherSeconds:
                    description: Time that went into the steps of the other trials.
                    type: number
                required:
                - trials
                - left
                type: object
                description: How far a sweep has come.
              evaluation:
                properties:
                  before:
                    maxProperties: 16
                    type: object
                    description: Of the model as it started.
                    additionalProperties:
                      type: number
                  after:
                    maxProperties: 16
                    type: object
                    description: Of the exported model.
                    additionalProperties:
                      type: number
                  change:
                    maxProperties: 16
                    type: object
                    description: For each score, how much it changed.
                    additionalProperties:
                      properties:
                        rows:
                          description: Held-out rows that it was measured on.
                          minimum: 0
                          type: integer
                        low:
                          type: number
                          description: Lower end of the paired 95% interval of after less before.
                        high:
                          type: number
                          description: Its upper end. One row gives no interval.
                      required:
                      - rows
                      type: object
                  verdict:
                    enum:
                    - better
                    - worse
                    - unclear
                    type: string
                    description: Whether the interval of the main score shows a change.
                  summary:
                    maxLength: 600
                    type: string
                    description: The main ones in a line.
                type: object
                description: The validation metrics, and those of evaluation.generate.
              reportPage:
                maxLength: 600
                type: string
                description: The run's report.html, once it is written.
              published:
                maxLength: 600
                type: string
                description: The hub repository and commit that hold the result.
              observedGeneration:
                description: The generation that this status describes.
                type: integer
              phase:
                description: Where the job is in its life.
                enum:
                - Pending
                - Queued
                - Starting
                - Running
                - Restarting
                - Suspended
                - Succeeded
                - Failed
                type: string
              reason:
                description: What is happening or what went wrong, in one word.
                type: string
              message:
                description: What is happening, or what went wrong and what to change.
                type: string
              conditions:
                description: For kubectl wait and GitOps tools.
                items:
                  properties:
                    type:
                      description: Ready, Succeeded, Reconciling or Stalled.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, for a person.
                      type: string
                    observedGeneration:
                      description: The generation that it describes.
                      type: integer
                    lastTransitionTime:
                      description: When its status last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
              sources:
                items:
                  properties:
                    job:
                      description: The TrainingJob that job:// names.
                      type: string
                    model:
                      type: string
                      description: Its whole model, if it left one.
                    adapter:
                      type: string
                      description: Its adapter, if it left one.
                    commits:
                      description: What each of those folders held when it was pinned.
                      type: object
                      additionalProperties:
                        type: string
                    spec:
                      description: The parts of its spec that follow its result. Secrets only by their names.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    outdated:
                      type: boolean
                      description: It has been trained again since. This job keeps to what it pinned.
                  required:
                  - job
                  type: object
                type: array
                description: What each job that this one names had committed.
              attempts:
                description: The last ten attempts, oldest first.
                items:
                  properties:
                    number:
                      description: Counts from 1.
                      type: integer
                    name:
                      description: Name of its child.
                      type: string
                    launcher:
                      description: The kind of its child.
                      enum:
                      - pytorchjob
                      - job
                      - jobset
                      type: string
                    nodes:
                      description: Number of pods.
                      type: integer
                    gpus:
                      description: GPUs of all its pods.
                      type: integer
                    specDigest:
                      description: Identifies the spec that its pods run.
                      type: string
                    output:
                      description: The folder that it writes to.
                      type: string
                    createdAt:
                      description: When it was decided on.
                      format: date-time
                      type: string
                    childUid:
                      type: string
                      description: UID of its child, once that is queued or has started a pod.
                    queue:
                      type: string
                      description: Kueue's LocalQueue, if it is in one.
                    queueDigest:
                      type: string
                      description: Identifies the labels and annotations that Kueue was given.
                    queuedAt:
                      format: date-time
                      type: string
                      description: When its queue last took it back.
                    requeues:
                      type: integer
                      description: How often its queue took it back after its pods had started.
                    admittedAt:
                      format: date-time
                      type: string
                      description: When it began to wait for pods; unset while it is queued.
                    partialSince:
                      format: date-time
                      type: string
                      description: Since when only some of its pods have had a node.
                    nodeCounts:
                      items:
                        type: integer
                      type: array
                      description: Under resources.minNodes, the sizes that the job may have.
                    nextNodes:
                      type: integer
                      description: The size of the next attempt, if it ended for another one.
                    spares:
                      description: Its search for the nodes that it lacks.
                      properties:
                        askedAt:
                          format: date-time
                          type: string
                          description: Since when spare pods exist.
                        startedAt:
                          format: date-time
                          type: string
                          description: When the first of them started.
                        releasedAt:
                          format: date-time
                          type: string
                          description: When they were last given up, as too few to be of use.
                      type: object
                    startedAt:
                      format: date-time
                      type: string
                      description: When all its pods had started.
                    podsDigest:
                      type: string
                      description: Identifies those pods, so that a replaced one is noticed.
                    podsCreatedAt:
                      format: date-time
                      type: string
                      description: When the first of those pods was made.
                    childGeneration:
                      type: integer
                      description: Its child's generation then, which a suspension raises.
                    advancedAt:
                      format: date-time
                      type: string
                      description: When it was last seen to finish a step.
                    restarts:
                      description: Restarts of its ranks within its pods.
                      type: integer
                    lastRestart:
                      type: string
                      description: The cause of the last of them.
                    finishedAt:
                      format: date-time
                      type: string
                      description: When it ended.
                    reason:
                      type: string
                      description: Why it ended, in one word.
                    message:
                      type: string
                      description: Why it ended, for a person.
                    faultyNode:
                      type: string
                      description: The node on which its fault began, if a node may be to blame.
                    lastStep:
                      type: integer
                      description: The last step that it finished.
                    signature:
                      type: string
                      description: Identifies the Python error that ended it, and the step.
                    stageSeconds:
                      maxProperties: 16
                      type: object
                      description: What its present pods have spent their time on.
                      additionalProperties:
                        maximum: 1000000000000.0
                        minimum: 0
                        type: number
                    costStage:
                      type: string
                      description: Which of those stages they were last seen in.
                  required:
                  - number
                  - name
                  - launcher
                  - nodes
                  - specDigest
                  - output
                  - createdAt
                  type: object
                type: array
              preparation:
                properties:
                  number:
                    description: Counts from 1.
                    type: integer
                  name:
                    description: Name of its child.
                    type: string
                  launcher:
                    description: The kind of its child.
                    enum:
                    - pytorchjob
                    - job
                    - jobset
                    type: string
                  nodes:
                    description: Number of pods.
                    type: integer
                  gpus:
                    description: GPUs of all its pods.
                    type: integer
                  specDigest:
                    description: Identifies the spec that its pods run.
                    type: string
                  output:
                    description: The folder that it writes to.
                    type: string
                  createdAt:
                    description: When it was decided on.
                    format: date-time
                    type: string
                  childUid:
                    type: string
                    description: UID of its child, once that is queued or has started a pod.
                  queue:
                    type: string
                    description: Kueue's LocalQueue, if it is in one.
                  queueDigest:
                    type: string
                    description: Identifies the labels and annotations that Kueue was given.
                  queuedAt:
                    format: date-time
                    type: string
                    description: When its queue last took it back.
                  requeues:
                    type: integer
                    description: How often its queue took it back after its pods had started.
                  admittedAt:
                    format: date-time
                    type: string
                    description: When it began to wait for pods; unset while it is queued.
                  partialSince:
                    format: date-time
                    type: string
                    description: Since when only some of its pods have had a node.
                  nodeCounts:
                    items:
                      type: integer
                    type: array
                    description: Under resources.minNodes, the sizes that the job may have.
                  nextNodes:
                    type: integer
                    description: The size of the next attempt, if it ended for another one.
                  spares:
                    description: Its search for the nodes that it lacks.
                    properties:
                      askedAt:
                        format: date-time
                        type: string
                        description: Since when spare pods exist.
                      startedAt:
                        format: date-time
                        type: string
                        description: When the first of them started.
                      releasedAt:
                        format: date-time
                        type: string
                        description: When they were last given up, as too few to be of use.
                    type: object
                  startedAt:
                    format: date-time
                    type: string
                    description: When all its pods had started.
                  podsDigest:
                    type: string
                    description: Identifies those pods, so that a replaced one is noticed.
                  podsCreatedAt:
                    format: date-time
                    type: string
                    description: When the first of those pods was made.
                  childGeneration:
                    type: integer
                    description: Its child's generation then, which a suspension raises.
                  advancedAt:
                    format: date-time
                    type: string
                    description: When it was last seen to finish a step.
                  restarts:
                    description: Restarts of its ranks within its pods.
                    type: integer
                  lastRestart:
                    type: string
                    description: The cause of the last of them.
                  finishedAt:
                    format: date-time
                    type: string
                    description: When it ended.
                  reason:
                    type: string
                    description: Why it ended, in one word.
                  message:
                    type: string
                    description: Why it ended, for a person.
                  faultyNode:
                    type: string
                    description: The node on which its fault began, if a node may be to blame.
                  lastStep:
                    type: integer
                    description: The last step that it finished.
                  signature:
                    type: string
                    description: Identifies the Python error that ended it, and the step.
                  stageSeconds:
                    maxProperties: 16
                    type: object
                    description: What its present pods have spent their time on.
                    additionalProperties:
                      maximum: 1000000000000.0
                      minimum: 0
                      type: number
                  costStage:
                    type: string
                    description: Which of those stages they were last seen in.
                  afterAttempt:
                    description: The number of the last attempt before it, or 0.
                    type: integer
                  inputsDigest:
                    description: Identifies the parts of the spec that its result depends on.
                    type: string
                  settingsDigest:
                    type: string
                    description: Identifies spec.preparation, if that is set.
                  reach:
                    description: What it can get at without taking a volume away from the GPUs' nodes.
                    properties:
                      data:
                        description: The data's files.
                        type: boolean
                      output:
                        description: The output folder.
                        type: boolean
                    type: object
                  plan:
                    properties:
                      engine:
                        description: The engine.
                        maxLength: 64
                        type: string
                      gpus:
                        description: GPUs over all nodes.
                        minimum: 0
                        type: integer
                      dataParallel:
                        description: Groups of ranks that see different examples.
                        minimum: 0
                        type: integer
                      tensor:
                        description: Tensor-parallel size.
                        minimum: 0
                        type: integer
                      pipeline:
                        description: Pipeline stages.
                        minimum: 0
                        type: integer
                      virtualPipeline:
                        description: Chunks in each stage.
                        minimum: 0
                        type: integer
                      context:
                        description: Context-parallel size.
                        minimum: 0
                        type: integer
                      expert:
                        description: Expert-parallel size.
                        minimum: 0
                        type: integer
                      sequence:
                        description: Whether sequence parallelism is on.
                        type: boolean
                      replicate:
                        description: Copies of the sharded model.
                        minimum: 0
                        type: integer
                      keepGathered:
                        description: Whether weights stay gathered throughout a step.
                        type: boolean
                      offloadOptimizer:
                        description: Whether the optimizer's state is in host memory.
                        type: boolean
                      sequenceLength:
                        minimum: 0
                        type: integer
                        description: Tokens in a full-length example. Unless it is stated, 2048 until the data has been read.
                      microBatchSize:
                        description: Full-length examples per forward pass.
                        minimum: 0
                        type: integer
                      precision:
                        description: Number format.
                        maxLength: 64
                        type: string
                      activationCheckpointing:
                        description: What is recomputed in the backward pass.
                        maxLength: 64
                        type: string
                      compiled:
                        type: boolean
                        description: Whether the model is compiled.
                      sharePrefixes:
                        type: boolean
                        description: Whether tokens that examples share are computed once.
                      whyNotShared:
                        maxLength: 600
                        type: string
                        description: If they are not, the reason.
                      rollouts:
                        properties:
                          rowsAtOnce:
                            minimum: 0
                            type: integer
                            description: Rows whose answers a rank writes together, without vLLM.
                          gpus:
                            minimum: 0
                            type: integer
                            description: GPUs that run vLLM, over all nodes.
                          tensor:
                            minimum: 0
                            type: integer
                            description: How many of them share each copy of the model.
                          memoryPerGpu:
                            maxLength: 64
                            type: string
                            description: The least that each of them needs.
                        type: object
                        description: 'How the answers of task: grpo are written.'
                      variables:
                        maxProperties: 8
                        type: object
                        description: Environment variables that this layout needs. The job's own env overrides them.
                        additionalProperties:
                          maxLength: 64
                          type: string
                      nodeCounts:
                        items:
                          minimum: 0
                          type: integer
                        maxItems: 256
                        type: array
                        description: The numbers of nodes, from resources.minNodes up, on which it can run.
                      checked:
                        type: boolean
                        description: Whether its memory could be estimated, and so its fit checked.
                      why:
                        maxLength: 600
                        type: string
                        description: Why this layout was chosen.
                      stepsDown:
                        minimum: 0
                        type: integer
                        description: How often it was made smaller because memory ran out.
                      images:
                        minimum: 0
                        type: integer
                        description: Distinct images in the rows.
                      parameters:
                        minimum: 0
                        type: integer
                        description: Of the model. This and the rest need a known architecture.
                      trainedParameters:
                        minimum: 0
                        type: integer
                        description: Those that get gradients.
                      memoryPerGpu:
                        maxLength: 64
                        type: string
                        description: Estimated peak of the fullest rank.
                      memoryAvailable:
                        maxLength: 64
                        type: string
                        description: What a rank has, if that is known.
                      memoryBytes:
                        properties:
                          weights:
                            description: This rank's share of the weights.
                            minimum: 0
                            type: integer
                          gradients:
                            description: Gradients that exist at the peak.
                            minimum: 0
                            type: integer
                          optimizer:
                            description: Adam's moments, and on Megatron the fp32 masters.
                            minimum: 0
                            type: integer
                          activations:
                            description: What is kept for the backward pass, or the keys and values of sampling.
                            minimum: 0
                            type: integer
                          logits:
                            description: One chunk of them, with its gradient.
                            minimum: 0
                            type: integer
                          gathered:
                            description: Whole layers that FSDP2 has gathered.
                            minimum: 0
                            type: integer
                          buffers:
                            description: Gradients on their way to be summed or reduced.
                            minimum: 0
                            type: integer
                          context:
                            description: An allowance for CUDA and NCCL, or on CPU for the process.
                            minimum: 0
                            type: integer
                        required:
                        - weights
                        - gradients
                        - optimizer
                        - activations
                        - logits
                        - gathered
                        - buffers
                        - context
                        type: object
                        description: The peak, by what holds it.
                      reservedBytes:
                        minimum: 0
                        type: integer
                        description: The peak with what a GPU's allocator keeps in its cache.
                      hostMemory:
                        maxLength: 64
                        type: string
                        description: Estimated need of each pod.
                      pinnedMemory:
                        maxLength: 64
                        type: string
                        description: The part of that which is pinned, to save or offload.
                      checkpointSize:
                        maxLength: 64
                        type: string
                        description: Of one checkpoint.
                      disk:
                        maxLength: 64
                        type: string
                        description: The most that checkpoints and model take in the output.
                      downloadBytes:
                        minimum: 0
                        type: integer
                        description: Weights that each pod fetches, as preparation found them.
                      saveTime:
                        maxLength: 64
                        type: string
                        description: For one checkpoint, if each node writes 500 MB/s.
                      saveFitsGracePeriod:
                        type: boolean
                        description: Whether that is less than runPolicy.gracePeriod.
                      steps:
                        minimum: 0
                        type: integer
                        description: Of the whole run. For one in epochs, known once the rows are read.
                      examples:
                        minimum: 0
                        type: integer
                        description: That those steps draw.
                      epochExamples:
                        minimum: 0
                        type: integer
                        description: In one pass over the rows that are trained on.
                      tokens:
                        minimum: 0
                        type: integer
                        description: 'In those steps, once the rows are read. Unknown for task: grpo.'
                      tokensExact:
                        type: boolean
                        description: Whether they were counted, and not scaled up from a part.
                      estimatedTime:
                        maxLength: 64
                        type: string
                        description: Rough time of those steps. Until the rows are read, every example is taken to be full.
                      gpuHours:
                        type: number
                        description: That time on all the GPUs.
                    required:
                    - engine
                    - gpus
                    - dataParallel
                    - microBatchSize
                    - precision
                    - activationCheckpointing
                    type: object
                    description: The plan that it made, from the model's config and the data.
                required:
                - number
                - name
                - launcher
                - nodes
                - specDigest
                - output
                - createdAt
                - afterAttempt
                - inputsDigest
                - reach
                type: object
                description: The last run of the pod that does what needs no GPU.
              notPrepared:
                type: string
                description: What preparation left out, and why.
              failures:
                description: Faults counted against runPolicy.backoffLimit.
                type: integer
              activeSeconds:
                description: Time that ended attempts ran, counted against activeDeadline.
                type: integer
              gpuSeconds:
                description: That time, on each of their GPUs.
                type: integer
              gpuSecondsByStage:
                type: object
                description: Those by starting, loading, compiling, training, evaluating, saving and redone.
                additionalProperties:
                  type: integer
              cost:
                properties:
                  currency:
                    description: Of the admin's prices.
                    type: string
                  gpuHour:
                    description: The price of one of the job's GPUs for an hour.
                    type: number
                  estimated:
                    type: number
                    description: plan.gpuHours at that price; of a sweep, for all trials.
                required:
                - currency
                - gpuHour
                type: object
                description: What the run will cost, if the admin has priced its GPUs.
              restarts:
                description: Times that its pods were replaced, and restarts within them.
                type: integer
              goodput:
                type: number
                description: Share of the time that pods ran which went into steps that were kept.
              avoidedNodes:
                items:
                  type: string
                type: array
                description: Nodes that failed twice. New pods go elsewhere if they can.
              podIdentity:
                description: What the last attempt's pods ran as. `trainmaster logs` reads the output as the same.
                properties:
                  image:
                    description: The trainer image.
                    type: string
                  spec:
                    description: The pods' service account, pull secrets and user.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  labels:
                    description: Those that give a pod its cloud identity.
                    type: object
                    additionalProperties:
                      type: string
                required:
                - image
                type: object
              finishedAt:
                format: date-time
                type: string
                description: When the job succeeded or failed.
              refusedEdit:
                properties:
                  generation:
                    description: The generation that was refused.
                    type: integer
                  reason:
                    description: Why, in one word.
                    type: string
                  message:
                    description: Why, and what to change.
                    type: string
                required:
                - generation
                - reason
                - message
                type: object
                description: Set while the present spec cannot run, and the job goes on with acceptedSpec.
              acceptedSpec:
                type: object
                description: The last spec that passed the checks, without env and podTemplate, which may hold secrets.
                x-kubernetes-preserve-unknown-fields: true
              acceptedDigest:
                type: string
                description: Identifies that spec, with its env and podTemplate.
            type: object
            description: What has happened so far.
            default:
              observedGeneration: -1
