// The browser of rollouts. What a model or a tool wrote reaches the page through textContent only.
const byId = (id) => document.getElementById(id);
const signed = (number) => (number > 0 ? "+" : "") + number.toFixed(2);
const outcomes = {
  all: () => true,
  right: (rollout) => rollout.correct,
  wrong: (rollout) => !rollout.correct,
  "cut short": (rollout) => rollout.stop_reason !== "finished",
};
let rollouts = [];

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function openPage() {
  rollouts = JSON.parse(document.querySelectorAll("script.page")[byId("page").selectedIndex].textContent);
  const groups = new Set(["all", ...rollouts.map((rollout) => rollout.group)]);
  byId("group").replaceChildren(...[...groups].map((group) => element("option", group)));
  showList();
}

function showList() {
  const group = byId("group").value;
  const shown = rollouts.filter(outcomes[byId("outcome").value]).filter((r) => group === "all" || group === `${r.group}`);
  byId("browser").style.display = shown.length ? "" : "none";
  byId("nothing").hidden = shown.length > 0;
  const inRl = "reward" in rollouts[0];
  const header = ["group", "sample", "outcome", ...(inRl ? ["reward", "advantage"] : []), "calls", "tokens"];
  document.querySelector("#list thead").replaceChildren(...header.map((name) => element("th", name)));
  const rows = shown.map((rollout) => {
    const row = document.createElement("tr");
    const outcome = rollout.correct ? "right" : "wrong";
    const sample = rollout.parent == null ? rollout.sample : `${rollout.sample} from ${rollout.parent}`;
    const learnt = inRl ? [signed(rollout.reward), signed(rollout.advantage)] : [];
    const cells = [rollout.group, sample, outcome, ...learnt, rollout.tool_calls, rollout.generated_tokens];
    row.append(...cells.map((text) => element("td", text, text === outcome ? outcome : "")));
    row.tabIndex = 0;
    row.onclick = row.onfocus = () => showRollout(rollout, row);
    return row;
  });
  document.querySelector("#list tbody").replaceChildren(...rows);
  if (shown.length) showRollout(shown[0], rows[0]);
}

function showRollout(rollout, row) {
  document.querySelector("tr.chosen")?.classList.remove("chosen");
  row.classList.add("chosen");
  const facts = [`${rollout.benchmark}, row ${rollout.index}`, `answer: ${rollout.answer ?? "none"}`, rollout.stop_reason];
  if ("reward" in rollout) {
    const parts = Object.entries(rollout.reward_parts ?? {}).map(([name, value]) => `${name} ${signed(value)}`);
    facts.push(`reward ${signed(rollout.reward)} (${parts.join(", ")})`, `advantage ${signed(rollout.advantage)}`);
  }
  const [[prompt], ...response] = rollout.pieces;
  byId("question").textContent = rollout.question;
  byId("facts").textContent = facts.join(" · ");
  byId("prompt").textContent = prompt;
  byId("response").replaceChildren();
  for (const [text, kind, surprisal] of response) {
    const span = byId("response").appendChild(element("span", text, kind));
    if (surprisal !== null) {
      span.title = `surprisal ${surprisal.toFixed(2)}`;
      span.style.background = `rgb(255 140 0 / ${Math.sqrt(Math.min(surprisal, 4)) * 40}%)`;
    }
  }
}

byId("page").onchange = openPage;
byId("group").onchange = byId("outcome").onchange = showList;
byId("page").selectedIndex = byId("page").length - 1;
openPage();
