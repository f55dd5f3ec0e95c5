// Shows a growing text as Markdown, which the server renders. This is the only HTML that enters the page.

import { json } from "./client.js";

const PAUSE = 80; // milliseconds between renderings of a text that is still growing
const GROWTH = 1 / 32; // by which an open block must grow to be rendered again, so that a long one costs linear time

let queue = Promise.resolve(); // a reloaded chat asks for its replies one at a time

function render(text) {
  const plain = () => ({ settled: "", open: element("p", "plain", text).outerHTML, rest: text });
  queue = queue.then(() => json("page/markdown", { text }).catch(plain));
  return queue;
}

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** The blocks of some HTML, with a language and a Copy button above each block of code. */
function blocks(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  for (const pre of template.content.querySelectorAll("pre")) {
    const language = element("span", "", pre.firstChild.className.replace("language-", ""));
    const figure = element("figure", "", element("figcaption", "", language, element("button", "copy", "Copy")));
    pre.replaceWith(figure);
    figure.append(pre);
  }
  return [...template.content.children];
}

/** Makes the children of `parent` from `old` onwards equal to `wanted`. What can stay does, and so stays selected. */
function patch(parent, old, wanted) {
  for (const node of wanted) {
    const next = old?.nextSibling;
    if (!old) parent.append(node);
    else if (old instanceof Text && node instanceof Text) patchText(old, node.data);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, old.firstChild, [...node.childNodes]);
    else old.replaceWith(node);
    old = next;
  }
  while (old?.nextSibling) old.nextSibling.remove();
  old?.remove();
}

function patchText(node, text) {
  const old = node.data;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

export class MarkdownView {
  box = element("div", "markdown");
  #apply;
  #settled = 0; // blocks of `box` that are final
  #rest = ""; // the text after them
  #shown = 0; // how much of that is in `box`
  #ended = false;
  #work = null;

  /** `apply` is called with each change to `box`, and makes it. */
  constructor(apply) {
    this.#apply = apply;
  }

  append(text) {
    this.#rest += text;
    if (this.#due) this.#work ??= this.#catchUp();
  }

  /** Resolves when all of the text is shown. */
  async end() {
    this.#ended = true;
    this.append("");
    await this.#work;
  }

  get #due() {
    return this.#rest.length - this.#shown > (this.#ended ? 0 : this.#shown * GROWTH);
  }

  async #catchUp() {
    while (this.#due) {
      const sent = this.#rest;
      const { settled, open, rest } = await render(sent);
      const final = blocks(settled);
      this.#apply(() => patch(this.box, this.box.children[this.#settled], [...final, ...blocks(open)]));
      this.#settled += final.length;
      this.#rest = this.#rest.slice(sent.length - rest.length);
      this.#shown = rest.length;
      if (!this.#ended) await new Promise((resolve) => setTimeout(resolve, PAUSE));
    }
    this.#work = null;
  }
}

async function copy(button) {
  const code = button.closest("figure").querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent.replace(/\n$/, "")); // a shell would run a final line break
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code); // over plain HTTP, only localhost has `navigator.clipboard`
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

document.addEventListener("click", ({ target }) => target.matches("button.copy") && copy(target));
