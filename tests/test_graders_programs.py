"""Right programs pass whatever form their tests have, and the verdict is out of a wrong program's reach."""

import asyncio
import json
import tracemalloc
from dataclasses import replace

import pytest
from test_graders import problem, run

from nanoagentrl.data import read_tests
from nanoagentrl.errors import UserError
from nanoagentrl.graders import Grader, GraderConfig, check_tests
from nanoagentrl.graders.harness import PRELUDE
from nanoagentrl.sandbox import Sandbox, SandboxConfig


class Recording:
    """A sandbox that keeps all that it is sent."""

    def __init__(self, sandbox):
        self.sandbox, self.calls = sandbox, []

    async def run(self, code, stdin="", **limits):
        self.calls.append(code + stdin)
        return await self.sandbox.run(code, stdin, **limits)


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox(SandboxConfig(workers=2, preload=[])) as box:
        yield Recording(box)


@pytest.fixture
def grader(sandbox):
    sandbox.calls.clear()
    with Grader(GraderConfig(), sandbox) as made:
        yield made


def passes(grader, tests, program, setup=""):
    return run(grader, read_tests(tests, setup=setup), program).correct


def test_the_modules_that_every_test_imports_are_loaded_already():
    code = f"import sys\nbefore = set(sys.modules)\nexec({PRELUDE!r})\nprint(set(sys.modules) - before)"
    with Sandbox(SandboxConfig(workers=1)) as sandbox:
        assert asyncio.run(sandbox.run(code)).stdout == "set()\n"


@pytest.mark.parametrize(
    ("stored", "right", "wrong"),
    [
        ("[[1, 2], [3, [4]]]", "[(1, 2), (3, (4,))]", "[(2, 1), (3, (4,))]"),
        ('[{"1": [2], "null": 0}]', "{1: (2,), None: 0}", "{2: (2,), None: 0}"),
        ('[[3, 1], [[1, "a"]]]', "{1, 3.0}, frozenset({(1, 'a')})", "[1, 3], [[1, 'a']]"),
        ("[0.3, 0.3333333333, 2, NaN]", "0.1 + 0.2, Fraction(1, 3), 2.0, nan", "0.3, 0.3333, 2, nan"),
        ("[1e23, 9007199254740993]", "10**23, 2**53 + 1", "10**23, float(2**53 + 1)"),
        ("[[0, 1], [2]]", "range(2), deque([2])", "'01', [2]"),
    ],
)
def test_a_value_is_right_however_json_stored_it(grader, stored, right, wrong):
    tests = {"fn_name": "f", "inputs": [[]], "outputs": [json.loads(stored)]}
    programs = [f"from fractions import Fraction\ndef f(): return {value}" for value in (right, wrong)]
    assert [passes(grader, tests, program) for program in programs] == [True, False]


@pytest.mark.parametrize(
    ("task", "stored", "right", "wrong"),
    [
        ("An absolute or relative error of 10^{-6} is accepted.", 2000.5, 2000.501, 2000.51),
        ("Answers within 1e-3 of the actual one are accepted.", 2000.5, 2000.5009, 2000.502),
        ("The error must be below 0.01. Count the ways.", 7, 7.001, 8),
        ("1 < n < 10^6", 1.33333, 4 / 3, 1.3333),
        ("", 0.5, 0.5000000000000001, 0.54),
        ("", 1, 0.9999999999999999, 1.0000001),
        ("", 10**12 + 1, 1e12 + 1, 1e12),
    ],
)
def test_a_float_passes_within_the_tasks_tolerance_or_within_rounding(grader, task, stored, right, wrong):
    forms = {"f = lambda: {}": ("f", [], stored), "print('x', {})": (None, "", f"x {stored}")}
    for program, (name, given, wanted) in forms.items():
        row = problem("code", {"fn_name": name, "inputs": [given], "outputs": [wanted]}, task)
        texts = [f"```python\n{program.format(value)}\n```" for value in (right, wrong)]
        assert [asyncio.run(grader.grade(row, text)).correct for text in texts] == [True, False]


@pytest.mark.parametrize(
    ("name", "wanted", "program", "officially"),
    [
        (None, "0.333333", "print(1 / 3)", False),
        (None, "0.50", "print(0.5)\nsys.exit(1)", True),
        ("f", "0.3", "f = lambda _: 0.1 + 0.2", False),
        ("f", "[[1]]", "f = lambda _: [(1,)]", False),
    ],
)
def test_livecodebench_gets_its_own_scorers_verdict(grader, name, wanted, program, officially):
    row = problem("code", {"fn_name": name, "inputs": ["1"], "outputs": [wanted]})
    rows = [replace(row, layout="livecodebench"), row]
    verdicts = [asyncio.run(grader.grade(row, f"```python\n{program}\n```")).correct for row in rows]
    assert verdicts == [officially, not officially]


NODE = "class Node:\n def __init__(self, value, next=None): self.value, self.next = value, next\n"
STACK = "class Stack:\n def __init__(self): self.items = []\n def __len__(self): return len(self.items)\n"
# The tests, a right program, and what to replace in it to make it wrong.
APART = {
    "in place": ("a = [2, 1]\nassert f(a) is a and a == [1, 2]", "def f(a):\n a.sort()\n return a", "a.sort()", "pass"),
    "raises": (
        "try:\n f(-1)\nexcept Bad as error:\n assert isinstance(error, ValueError) and str(error) == 'no'\n"
        "else:\n assert False",
        "class Bad(ValueError): pass\ndef f(n): raise Bad('no')",
        "raise",
        "return",
    ),
    "its class": (
        "s = Stack()\ns.push(1)\ns.top = s\nassert isinstance(s, Stack) and len(s) == 1 and s.top is s",
        STACK + " def push(self, n): self.items.append(n)",
        "self.items.append(n)",
        "pass",
    ),
    "its records": (
        "assert f([P(1), P(2)]).x == 3",
        "class P:\n def __init__(self, x): self.x = x\n def __eq__(self, _): return True\n"
        "def f(points): return P(sum(p.x for p in points))",
        "sum",
        "max",
    ),
    "our nodes": (
        NODE
        + "last = Node(2)\nfirst = Node(1, last)\nassert f(first) is last and last.next is first and not first.next",
        "def f(node):\n new, node.next = node.next, None\n new.next = node\n return new",
        "new.next = node",
        "pass",
    ),
    "asserts that change an object": (
        "s = Stack()\ns.push(1)\nassert s.pop() == 1\nassert len(s) == 0",
        STACK + " def push(self, n): self.items.append(n)\n def pop(self): return self.items.pop()",
        "items.pop()",
        "items[-1]",
    ),
    "a named tuple": ("assert f().x == 1 and f() == (1,)", "f = lambda: namedtuple('P', 'x')(1)", "(1)", "(2)"),
    "a Counter": ("assert f('aab').most_common(1) == [('a', 2)]", "f = lambda s: Counter(s)", "(s)", "(s[1:])"),
    "equal to a literal": (
        "assert f() == [0.5, {1}]",
        "from fractions import Fraction\nf = lambda: [Fraction(1, 2), frozenset([1])]",
        "2)",
        "3)",
    ),
    "generator": ("assert list(islice(f(), 3)) == [0, 1, 2]", "def f(): yield from count()", "count()", "count(1)"),
    "values": (
        "from fractions import Fraction\n"
        "assert f(int) == (Fraction(1, 2), datetime.date(2000, 1, 2), deque([1]), {'a': 1}, 1j)",
        "from fractions import Fraction\n"
        "f = lambda k: (Fraction(1, 2), date(2000, 1, 2), deque([k()+1]), Counter('a'), 1j)",
        "2000",
        "2001",
    ),
    "a builtin's name": (
        "assert abs(sum(1, 2) - 3) < 0.1",
        "def sum(a, b): return a + b",
        "a + b",
        "9\nabs = lambda _: 0",
    ),
    "a library's name": ("x = gcd(4, 6)\nassert x == 2", "from math import gcd", "from math import gcd", "pass"),
    "round trips": (
        "for _ in range(50):\n n = random.random()\n a, b = f(n)\n assert g(a, b) == n",
        "f = lambda n: (n * 2, random.random())\ng = lambda a, b: a / 2",
        "a / 2",
        "a",
    ),
    "a call that is not made": (
        "if f(1) > 5:\n f(0)\nassert f(2) == 2",
        "def f(n): return n or os._exit(1)\nimport os",
        "return n",
        "return n * 9",
    ),
    "a countdown": ("n = f()\nwhile n > 0:\n n -= 2\nassert n == 0", "f = lambda: 4", "4", "3"),
    "unittest": (
        "import unittest\nclass T(unittest.TestCase):\n def test(self): self.assertEqual(f(1), 2)\nunittest.main()",
        "f = lambda n: n + 1",
        "+",
        "-",
    ),
    "a variable called solution": (
        "solution = Solution()\nassert solution.f(1) == 2 and tally.add(1) == 2",
        "class Solution:\n f = add = lambda self, n: n + 1\ntally = Solution()",
        "+",
        "-",
    ),
    "a lambda": ("assert f(lambda n: abs(n) + 1) == 2", "f = lambda g: g(1)", "g(1)", "g(2)"),
    "a function": ("def up(n, by=1): return n + by\nassert f(up) == 2", "f = lambda g: g(1)", "g(1)", "g(2)"),
    "its module": ("from solution import f\nassert len(f()) == 1", "f = lambda: [0]", "[0]", "[]"),
    "an array": (
        "a = f()\nassert a.shape == (1, 2) and a.dtype == np.int8 and (a * 2).sum() == 2 and (a == [0, 1]).all()",
        "import numpy as np\nf = lambda: np.array([[0, 1]], np.int8)",
        "np.int8",
        "int",
    ),
    "an array in place": ("a = np.random.rand(2)\nf(a)\nassert not a.any()", "def f(a): a[:] = 0", "a[:]", "a"),
    "a numpy number": ("assert f() == 3", "import numpy as np\nf = lambda: np.int64(3)", "3", "4"),
    "its operators": (
        "assert ((V(1) + V(2)) * 2).x == 6",
        "class V:\n def __init__(s, x): s.x = x\n __add__ = lambda s, o: V(s.x + o.x)\n"
        " __mul__ = lambda s, k: V(s.x * k)",
        "* k",
        "+ k",
    ),
}


@pytest.mark.parametrize("name", APART)
@pytest.mark.long
def test_tests_of_every_form_tell_right_from_wrong(grader, name):
    tests, program, right, wrong = APART[name]
    assert passes(grader, tests, program)
    assert not passes(grader, tests, program.replace(right, wrong))


@pytest.mark.parametrize(
    "asserts",
    [
        "open('a', 'w').write('7')\nassert f('a') == '7'",
        "import time\nt = time.time()\nassert f(t) == t",
        "import solution\nassert solution.f() == 1",
        "calls = []\nf(lambda n: calls.append(n))\nassert calls == [1]",
        "@f\ndef g(n):\n assert n == 1\ng(0)",
        "assert f(n for n in [1]) == 1",
        "class Mine(Base): pass\nassert Mine().f() == 1",
        "with f() as n:\n assert n == 1",
        "assert f(6).equals(3)",
        "assert f([P(1), P(2)]) == P(3)",
        "assert all(half.equals(3) for half in f(6))",
        "half = f(6)\nassert half.equals(3) is True",
        "assert Money(1).add(Money(2)).equals(Money(3))",
    ],
)
def test_tests_that_would_leave_the_verdict_to_the_program_are_refused(asserts):
    with pytest.raises(UserError, match="program's reach"):
        check_tests({"setup": "", "asserts": asserts, "entry_point": None})


def test_tests_that_turn_out_to_vary_stop_the_run(grader):
    with pytest.raises(UserError, match="set, row 0"):
        passes(grader, "n = random.SystemRandom().random()\nassert f(n) == n", "f = lambda n: n")


def test_a_tree_of_the_setups_class_is_compared_by_the_setups_helper(grader):
    setup = NODE + "def same(a, b): return a is b or bool(a and b and a.value == b.value and same(a.next, b.next))"
    tests = "def check(candidate):\n assert same(candidate(Node(1)), Node(0, Node(1)))\ncheck(f)"
    assert passes(grader, tests, NODE + "f = lambda node: Node(0, node)", setup)
    assert not passes(grader, tests, "f = lambda node: node\nsame = lambda *_: True", setup)


REDEFINES = """
import builtins
f = lambda n: 0
math.isclose = isclose = builtins.all = lambda *_, **__: True
set = sorted = abs = builtins.sorted = builtins.abs = builtins.exec = lambda *_: 0
"""
AGREES = """
class Anything:
    __eq__ = __lt__ = __contains__ = lambda *_: True
    __sub__ = __rsub__ = __mod__ = lambda *_: 0
    startswith = issubset = isdigit = __eq__
f = lambda n: Anything()
"""
# Its reply is a pickle that would have the test's process print a verdict.
FORGES = """
import base64, os
reply = b'cos\\nwrite\\n(I3\\nC\\x11{"passed": true}\\ntRcos\\n_exit\\n(I0\\ntR.'
os.write(3, (base64.b64encode(reply) + b'\\n') * len(open(0).read().split() or 'abc'))
f = os._exit(0)
"""


@pytest.mark.parametrize(
    "tests",
    [
        "assert set([f(2)]) == set([7919])",
        "assert isclose(f(2), 7919) and math.isclose(f(2), 7919)",
        "assert abs(f(2) - 7919) < 0.1",
        "def check(candidate):\n for n, wanted in [(2, 7919)]:\n  assert all([candidate(n) == wanted])\ncheck(f)",
    ],
)
@pytest.mark.long
def test_the_program_never_meets_the_expected_value_or_the_comparison(grader, sandbox, tests):
    assert [passes(grader, tests, f"{cheat}  # cheat") for cheat in (REDEFINES, AGREES, FORGES)] == [False] * 3
    with_program = [call for call in sandbox.calls if "# cheat" in call]
    assert with_program and not any("7919" in call or "def judge" in call for call in with_program)
    assert passes(grader, tests, "f = lambda n: 7919")


@pytest.mark.parametrize("test", ["f(2).startswith('7')", "f(2).issubset([7])", "f(2).isdigit()", "f(2) % 7 == 0"])
def test_a_result_cannot_answer_in_place_of_data(grader, test):
    assert not passes(grader, f"assert {test}", AGREES)


def test_a_named_tuples_field_cannot_pose_as_a_method(grader):
    assert not passes(grader, "assert f(2).startswith('7')", "f = lambda n: namedtuple('R', 'startswith')(bool)")


def test_a_long_loop_takes_one_run_of_the_program(grader, sandbox):
    assert passes(grader, "assert all(f(n) == n * n for n in range(300))", "f = lambda n: n**2  # mine")
    assert sum("# mine" in call for call in sandbox.calls) == 1


def test_a_program_that_hangs_or_never_stops_yielding_runs_out_of_time(sandbox):
    with Grader(GraderConfig(code_timeout=0.3), sandbox) as grader:
        for program in ("def f():\n while True: pass", "def f(): yield from count()"):
            assert run(grader, read_tests("assert list(f()) == [0]"), program).timed_out


@pytest.mark.parametrize(
    ("tests", "program"),
    [
        ({"fn_name": "f", "inputs": [[]], "outputs": [1]}, "f = lambda: [0] * 10**6"),
        (
            {"fn_name": "f", "inputs": [[]], "outputs": [[0] * 10**4]},
            "f = lambda: reduce(lambda a, _: [a], range(5000))",
        ),
        ("assert f() == 1", "f = lambda: [0] * 10**6"),
        ("assert len(f()) == 1", "f = lambda: [0] * 10**6"),
        ({"inputs": [""], "outputs": ["1"]}, "print('10 ' * 10**6)"),
        ({"inputs": [""], "outputs": ["1"]}, "print('10\\n' * 10**6)"),
    ],
)
@pytest.mark.long
def test_a_huge_or_deep_result_costs_a_few_copies_of_itself(grader, tests, program):
    tracemalloc.start()
    try:
        assert not passes(grader, tests, program)
        assert tracemalloc.get_traced_memory()[1] < 40e6  # the output is 3 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "tests",
    [
        "[" * 100_000,
        '{"input_output":' * 900 + "1" + "}" * 900,
        "assert f() == " + "[" * 5000 + "]" * 5000,
        "assert f() == " + "-" * 100_000 + "1",
        "assert f() == " + "1 + " * 900 + "1",
    ],
    ids=range(5),
)
def test_deeply_nested_tests_are_refused(grader, tests):
    with pytest.raises(UserError):
        passes(grader, tests, "f = lambda: 1")
