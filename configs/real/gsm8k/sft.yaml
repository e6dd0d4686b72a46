# The cold start: one pass over ToRA's right solutions.
model: ibm-granite/granite-4.0-350m
data: runs/gsm8k/data/sft.jsonl
out: runs/gsm8k/sft
epochs: 1
batch:
  size: 8
validation:
  share: 0
checkpoint:
  every: 100
optimizer:
  lr: 1.0e-5
