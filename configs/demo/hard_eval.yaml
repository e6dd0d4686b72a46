# After configs/demo/eval.yaml: held-out problems of the harder tier.
model: runs/hard/rl/model
data: demo:hard_test
out: runs/hard/eval_rl
n: 1
rollout:
  max_response_tokens: 256
