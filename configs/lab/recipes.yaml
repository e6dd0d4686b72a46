# GRPO-T against GRPO-TCR and GRPO-SCR, all with the same token budget. DemyAgent finds both better than GRPO-T.
out: runs/lab/questions/recipes
primary: validation/test/avg@4
settings:
  grpo_t: loss.clip_high=0.2 loss.kl=0.001 reward.overlong_buffer=0
  grpo_tcr: ""
  grpo_scr: loss.ratio=sequence loss.average=sequence loss.clip_low=0.0003 loss.clip_high=0.0004 loss.dual_clip=null
metrics: [accuracy, entropy, clip_high]
prepare:
  - examples/lab/build.py
  - sft configs/lab/base/sft.yaml
rl: configs/lab/base/task.yaml configs/lab/base/rl.yaml configs/lab/base/short.yaml
seeds: [11, 12, 13, 14, 15]
jobs: 2
keep_checkpoints: false
