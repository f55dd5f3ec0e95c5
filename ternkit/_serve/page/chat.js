// The conversation: what is kept of it, how it is shown, and what the controls do to it.

import { chunks, json, useKey } from "./page/client.js";
import { element, MarkdownView } from "./page/markdown.js";

const $ = (id) => document.getElementById(id);
const SETTINGS = ["system", "temperature", "limit", "thinking"];

// An exchange is { message, reasoning, reply, note }. The model no longer sees the first `forgotten` of them.
const newChat = () => ({ exchanges: [], forgotten: 0 });
let chat = newChat();
let cleared = null; // the chat that Undo brings back
let running = null; // the AbortController of the reply in progress

// ---- What a reload keeps. Settings are shared by all tabs; each tab has its own chat, draft and key.

function save() {
  const tab = { chat, cleared, draft: $("message").value, key: $("key").value };
  try {
    sessionStorage.setItem("ternkit.tab", JSON.stringify(tab));
  } catch {
    fail("The browser cannot store this chat, so a reload will lose it.");
  }
}

function saveSettings() {
  localStorage.setItem("ternkit.settings", JSON.stringify(Object.fromEntries(SETTINGS.map((id) => [id, $(id).value]))));
}

function restore() {
  const settings = JSON.parse(localStorage.getItem("ternkit.settings")) ?? {};
  for (const id of SETTINGS) $(id).value = settings[id] ?? $(id).value;
  const tab = JSON.parse(sessionStorage.getItem("ternkit.tab"));
  if (!tab) return;
  ({ chat, cleared } = tab);
  $("message").value = tab.draft;
  $("key").value = tab.key;
  useKey(tab.key);
  takeBackUnanswered();
}

// ---- The log

/** Makes a change, and follows it down unless the reader has scrolled away or is selecting text. */
function following(change) {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  const selection = getSelection();
  const selecting = !selection.isCollapsed && log.contains(selection.anchorNode);
  if (atEnd && !selecting) log.scrollTop = log.scrollHeight;
}

/** Adds an exchange to the log, and returns the parts that a reply fills. */
function draw(exchange) {
  const reasoning = new Text(exchange.reasoning);
  const fold = element("details", "", element("summary", "", "Reasoning"), element("p", "plain", reasoning));
  const reply = new MarkdownView(following);
  const note = element("small", "", exchange.note);
  const box = element("article", "assistant", fold, reply.box, note);
  fold.hidden = !exchange.reasoning;
  reply.append(exchange.reply);
  $("log").append(element("section", "", element("article", "user", element("p", "plain", exchange.message)), box));
  $("log").scrollTop = $("log").scrollHeight;
  return { box, fold, reasoning, reply, note };
}

function drawChat() {
  $("log").replaceChildren();
  for (const exchange of chat.exchanges) draw(exchange).reply.end();
  markForgotten();
  $("cleared").hidden = !cleared;
}

function markForgotten() {
  $("forgotten")?.remove();
  if (!chat.forgotten) return;
  const count = chat.forgotten === 1 ? "exchange" : `${chat.forgotten} exchanges`;
  const note = element("p", "", `The context is full, so the model has forgotten the ${count} above.`);
  note.id = "forgotten";
  $("log").children[chat.forgotten - 1].after(note);
}

/** Shows what went wrong, with a Retry button if there is something to `retry`. */
function fail(message, retry = null) {
  following(() => {
    $("failure").hidden = !message;
    $("error").textContent = message;
    $("retry").hidden = !retry;
    $("retry").onclick = retry;
  });
}

// ---- A reply

function requestBody() {
  const system = $("system").value.trim();
  const thinking = $("thinking").value;
  const turns = chat.exchanges.slice(chat.forgotten).flatMap(({ message, reply, reasoning }) => [
    { role: "user", content: message },
    { role: "assistant", content: reply, reasoning_content: reasoning || undefined },
  ]);
  turns.pop(); // the reply that is asked for
  return {
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    temperature: $("temperature").valueAsNumber, // an empty field becomes null, the server's default
    max_completion_tokens: $("limit").valueAsNumber,
    chat_template_kwargs: thinking ? { enable_thinking: thinking === "on" } : undefined,
    truncation: "auto",
    stream: true,
    stream_options: { include_usage: true },
  };
}

function summary(tokens, milliseconds, finish) {
  const speed = tokens > 1 && `${Math.round((1000 * (tokens - 1)) / Math.max(milliseconds, 1))} a second`;
  const parts = [`${tokens} token${tokens === 1 ? "" : "s"}`, speed, finish === "length" && "cut at the limit"];
  return parts.filter(Boolean).join(" · ");
}

async function streamReply(exchange, view, signal) {
  let start;
  let finish;
  for await (const { choices, usage, dropped_messages: dropped } of chunks(requestBody(), signal)) {
    signal.throwIfAborted(); // chunks may have been waiting
    if (start === undefined && dropped) {
      chat.forgotten += dropped / 2;
      following(markForgotten);
    }
    start ??= performance.now();
    finish = choices[0]?.finish_reason ?? finish;
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    if (reasoning) {
      exchange.reasoning += reasoning;
      following(() => {
        view.fold.hidden = false;
        view.reasoning.appendData(reasoning);
      });
    }
    if (content) {
      exchange.reply += content;
      view.reply.append(content);
    }
    if (usage) exchange.note = summary(usage.completion_tokens, performance.now() - start, finish);
  }
}

/** Ends the last exchange's place in the chat and in the log. */
function removeLast() {
  chat.exchanges.pop();
  $("log").lastChild?.remove();
}

/** If the last reply was stopped before it began, puts its message back into the box, and returns true. */
function takeBackUnanswered() {
  const last = chat.exchanges.at(-1);
  if (!last || last.reply || last.reasoning || last.note !== "stopped") return false;
  removeLast();
  const box = $("message");
  if (box.value) box.setRangeText(`${last.message}\n`, 0, 0); // this keeps the caret in what has been typed since
  else box.value = last.message;
  return true;
}

function setRunning(controller) {
  running = controller;
  if (!running && document.activeElement === $("stop")) $("message").focus();
  $("stop").hidden = !running;
  $("send").ariaDisabled = Boolean(running);
}

async function ask(message) {
  const exchange = { message, reasoning: "", reply: "", note: "" };
  const view = draw(exchange);
  const controller = new AbortController();
  exchange.note = "stopped"; // unless the reply ends, which a reload can also prevent
  chat.exchanges.push(exchange);
  cleared = null;
  $("cleared").hidden = true;
  fail("");
  view.box.ariaBusy = true;
  setRunning(controller);
  const error = await streamReply(exchange, view, controller.signal).catch((error) => error);
  await view.reply.end();
  if (running !== controller) return; // New chat has taken over
  following(() => (view.note.textContent = exchange.note));
  view.box.ariaBusy = false;
  setRunning(null);
  const again = () => {
    removeLast();
    ask(message);
  };
  const retry = takeBackUnanswered() ? send : again;
  if (error && !controller.signal.aborted) report(error, retry);
  save();
}

function send() {
  const message = $("message").value;
  if (running || !message.trim()) return;
  $("message").value = "";
  $("message").focus();
  ask(message);
}

// ---- The server, and its key

/** Shows a failed request. One that the server has refused would fail again, and so gets no Retry. */
function report(error, retry) {
  const refused = error.status >= 400 && error.status < 500 && error.status !== 429;
  if (error.status !== 401) return fail(error.message, refused ? null : retry);
  fail("This server needs an API key.", connect);
  $("login-error").textContent = $("key").value ? "The server did not accept this key." : "";
  if (!$("login").open) $("login").showModal();
  $("key").select();
}

async function connect() {
  try {
    $("model").textContent = (await json("v1/models")).data[0].id;
  } catch (error) {
    if (error.status !== 401) $("login").close();
    return report(error, connect);
  }
  if ($("failure").hidden) return;
  fail("");
  $("login").close();
  $("message").focus();
  if (!running) drawChat(); // its Markdown could not be rendered before
}

// ---- The controls

function replaceChat(next, undone) {
  chat = next;
  cleared = undone;
  fail("");
  drawChat();
  save();
  $("message").focus();
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
$("send").addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault(); // a double click must not repeat a message that has just failed
});
$("message").addEventListener("keydown", (event) => {
  // Safari ends a composition before it reports the Enter that has confirmed it, and then only the code tells.
  const composing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || composing) return;
  event.preventDefault();
  send();
});
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => {
  running?.abort();
  setRunning(null);
  takeBackUnanswered();
  replaceChat(newChat(), chat.exchanges.length ? chat : cleared);
});
$("undo").addEventListener("click", () => replaceChat(cleared, null));
$("toggle").addEventListener("click", () => {
  following(() => ($("settings").hidden = !$("settings").hidden));
  $("toggle").ariaExpanded = !$("settings").hidden;
});
for (const kind of ["input", "change"]) $("settings").addEventListener(kind, saveSettings);
$("login-form").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey($("key").value);
  connect();
});
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save); // a phone may discard a hidden tab without a further event

try {
  restore();
} catch {
  // The browser forbids storage, which `save` will say.
}
drawChat();
connect();
