# After configs/demo/rl.yaml: RL on the harder tier.
model: runs/hard/sft/model
data: demo:hard_train
out: runs/hard/rl
rollout:
  max_response_tokens: 256
