// Text reaches the page only through `textContent` and `append`, so markup in it stays text.

const $ = (id) => document.getElementById(id);
let turns = [];
let running = null; // the AbortController of the reply in progress

function showSettings(open) {
  $("settings").hidden = !open;
  $("toggle").ariaExpanded = open;
}

async function request(path, options = {}) {
  const key = $("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) showSettings(true);
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("the reply was cut off");
}

function addTurn(role, content) {
  const [box, text, note] = ["article", "p", "small"].map((tag) => document.createElement(tag));
  box.className = role;
  text.dir = "auto";
  text.textContent = content;
  box.append(text, note);
  $("log").append(box);
  $("log").scrollTop = $("log").scrollHeight;
  return { box, text, note };
}

/** Makes a change, and follows it down unless the reader has scrolled away. */
function following(change) {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

async function streamReply(messages, { text, note }) {
  const system = $("system").value.trim();
  const body = JSON.stringify({
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: $("temperature").valueAsNumber, // an empty field becomes null, the server's default
    max_completion_tokens: $("limit").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  });
  const response = await request("v1/chat/completions", { method: "POST", body, signal: running.signal });
  let start, finish;
  for await (const { choices, usage } of events(response)) {
    start ??= performance.now();
    finish = choices[0]?.finish_reason ?? finish;
    following(() => {
      text.append(choices[0]?.delta.content ?? "");
      if (!usage) return;
      const count = usage.completion_tokens;
      const speed = count > 1 && `${Math.round((1000 * (count - 1)) / Math.max(performance.now() - start, 1))} a second`;
      const parts = [`${count} token${count === 1 ? "" : "s"}`, speed, finish === "length" && "cut at the limit"];
      note.textContent = parts.filter(Boolean).join(" · ");
    });
  }
}

async function send(event) {
  event.preventDefault();
  const content = $("message").value;
  if (running || !content.trim()) return;
  const conversation = turns; // "New chat" replaces it
  const [asked, reply] = [addTurn("user", content), addTurn("assistant", "")];
  $("message").value = $("error").textContent = "";
  reply.box.ariaBusy = true;
  setRunning(new AbortController());
  try {
    await streamReply([...conversation, { role: "user", content }], reply);
  } catch (error) {
    if (error.name !== "AbortError") $("error").textContent = error.message;
    if (!reply.text.textContent && conversation === turns) {
      // Nothing was said, so the message goes back to be changed or sent again.
      asked.box.remove();
      reply.box.remove();
      $("message").value = [content, $("message").value].filter(Boolean).join("\n");
      return;
    }
    reply.note.textContent = "stopped";
  } finally {
    reply.box.ariaBusy = false;
    setRunning(null);
    $("message").focus();
  }
  conversation.push({ role: "user", content }, { role: "assistant", content: reply.text.textContent });
}

async function showModel() {
  try {
    $("model").textContent = (await (await request("v1/models")).json()).data[0].id;
    $("error").textContent = "";
  } catch (error) {
    $("error").textContent = error.message;
  }
}

$("composer").addEventListener("submit", send);
$("message").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
});
$("stop").addEventListener("click", () => running?.abort());
$("toggle").addEventListener("click", () => showSettings($("settings").hidden));
$("key").addEventListener("change", showModel);
$("clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  $("log").replaceChildren();
  $("error").textContent = "";
  $("message").focus();
});
showModel();
