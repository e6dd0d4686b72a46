# After an evaluation config: the same benchmark with no tool on offer, and prompts that do not mention one.
tools:
  names: []
problems:
  math_template: "Work through this problem one step at a time.\n\n{question}\n\nPut the final answer in \\boxed{}."
  choice_template: "Work through this question one step at a time.\n\n{question}\n\nPut your letter in \\boxed{}."
  code_template: "{question}\n\nPlan your solution. End with the whole program in one ```python code block."
