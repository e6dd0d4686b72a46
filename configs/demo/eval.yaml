# Held-out problems, sampled as in training: at temperature 1, and within the same budgets.
model: runs/demo/rl/model
data: demo:test
out: runs/demo/eval_rl
limit: 64
n: 2
rollout:
  max_prompt_tokens: 768
  max_response_tokens: 192
  max_turns: 3
