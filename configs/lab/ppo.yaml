# Advantages from a critic, against advantages from the group, on equally many rollouts.
# Search-R1 finds that GRPO learns sooner, which is what a run of 60 steps can show.
out: runs/lab/questions/ppo
primary: validation/test/avg@4
settings:
  ppo: advantage.estimator=gae critic.lr=1e-3
  grpo: ""
metrics: [accuracy, entropy, tool_calls]
prepare:
  - examples/lab/build.py
  - sft configs/lab/base/sft.yaml
rl: configs/lab/base/task.yaml configs/lab/base/rl.yaml configs/lab/base/short.yaml
seeds: [11, 12, 13, 14, 15]
jobs: 2
keep_checkpoints: false
