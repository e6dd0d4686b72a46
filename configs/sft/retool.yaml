# ReTool's cold start. With tools.protocol=chat, the same data is the stitched set of DemyAgent's comparison.
model: Qwen/Qwen2.5-7B-Instruct
data: JoeYing/ReTool-SFT
out: runs/sft_retool
epochs: 2
tools:
  protocol: retool
batch:
  size: 32
  max_tokens: 16384
policy:
  micro_batch_tokens: 16384
  gradient_checkpointing: true
checkpoint:
  every: 50
