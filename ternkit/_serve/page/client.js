// Requests to the server. Each failure is a ServerError with a sentence to show, unless the caller has aborted.

const UNREACHABLE = "The server cannot be reached. Check that it is still running.";
const CUT_OFF = "The connection to the server was lost during the reply.";

export class ServerError extends Error {
  /** `status` is HTTP's, or 0 if the server has given none. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

let key = "";

export function useKey(text) {
  key = text.trim();
}

/** OpenAI's error object as a sentence. */
function sentence({ message }) {
  const text = message.replace(/^messages: /, "");
  return `${text[0].toUpperCase()}${text.slice(1)}.`;
}

/** Waits for the network, whose own errors say only such things as "Failed to fetch". */
async function over(network, message) {
  try {
    return await network;
  } catch (error) {
    throw error.name === "AbortError" ? error : new ServerError(message);
  }
}

async function request(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await over(fetch(path, options), UNREACHABLE);
  if (response.ok) return response;
  const answer = await response.json().catch(() => null); // a proxy's errors are not JSON
  const message = answer?.error?.message ? sentence(answer.error) : `The server answered ${response.status}.`;
  throw new ServerError(message, response.status);
}

/** The JSON that a route answers. With a body, the request is a POST. */
export async function json(path, body) {
  const response = await request(path, body);
  return over(response.json(), UNREACHABLE);
}

/** Yields the chunks of a streamed chat completion. */
export async function* chunks(body, signal) {
  const response = await request("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const part = await over(reader.read(), CUT_OFF);
    if (part.done) throw new ServerError(CUT_OFF);
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new ServerError(sentence(chunk.error));
      yield chunk;
    }
  }
}
