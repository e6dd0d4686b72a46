# After task.yaml: the held-out problems, sampled as in training.
model: runs/lab/rl/model
data: runs/lab/data/test.jsonl
out: runs/lab/eval_rl
n: 4
