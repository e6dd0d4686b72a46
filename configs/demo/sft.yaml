# The cold start teaches the format of a call and of an answer. One example in three uses the tool.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: demo:sft
out: runs/demo/sft
epochs: 1
batch:
  size: 8
optimizer:
  lr: 2.0e-4
validation:
  share: 0.04
  every: 8
checkpoint:
  every: 50
