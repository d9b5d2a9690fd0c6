# The original: fp16 LoRA weights on ChatGLM2-6B-int4, where Adam gave NaN on the second sample and SGD did not.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: fp16
  quantization: nf4
data:
  train: ../data/slogans.jsonl
  prompt: "为这些关键词写一句广告：{content}"
  response: "{summary}"
  max_eval_examples: 1
adapter: {precision: model}
optimizer: {lr: 1e-3, max_grad_norm: 0.1, schedule: step, step_size: 2, gamma: 0.5}
train: {steps: 3, batch_size: 1, eval_every: 3}
space:
  optimizer.name: [adam, sgd]
  optimizer.eps: {choices: [1e-8, 1e-3], when: {optimizer.name: adam}}
search: {sampler: grid, pruner: none}
