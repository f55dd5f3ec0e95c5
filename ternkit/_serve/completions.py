"""/v1/completions"""

import codecs
from collections.abc import Sequence

from ternkit._generate.continuation import Continuation
from ternkit._generate.jobs import Piece, Score, Writing
from ternkit._serve.answers import Generation, Json, token_text
from ternkit._serve.requests import MAX_REPLIES, CompletionRequest, check
from ternkit._serve.served import Decoding, Served


class Completion(Generation):
    prefix = "cmpl"
    kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, served: Served, request: CompletionRequest) -> None:
        check(len(request.prompt) * request.n <= MAX_REPLIES, "prompt", f"prompts times n may be {MAX_REPLIES} at most")
        decoding = Decoding(served, request, request.max_tokens)
        self._echo = request.echo
        self._token_bytes = served.token_bytes() if request.logprobs is not None else None
        replies = []
        self._choices = list[_Choice]()
        for prompt in request.prompt:
            ids = served.checked(prompt, served.language.prompt_ids, "prompt")
            text = prompt if isinstance(prompt, str) else served.tokenizer.decode(ids)
            added = len(served.language.opening) if isinstance(prompt, str) else 0
            for sampler in decoding.samplers():
                sequence = Continuation(served.language, ids, sampler, decoding.ending, served.context)
                job = Writing(sequence, alternatives=request.logprobs, echo=request.echo, speculate=served.speculate)
                replies.append(job)
                self._choices.append(_Choice(text, added, request.echo))
        super().__init__(served, replies, request)

    def choice(self, number: int, piece: Piece, streamed: bool) -> Json:
        choice = self._choices[number]
        echoed = self._echo and not choice.begun
        choice.begun = True
        unscored = [int(self.jobs[number].prompt[0])] if echoed else []  # nothing predicts a prompt's first token
        logprobs = choice.logprobs(self._token_bytes, unscored, piece.scores) if self._token_bytes else None
        text = choice.prompt + piece.text if echoed else piece.text
        return {"index": number, "text": text, "logprobs": logprobs, "finish_reason": piece.finish}


class _Choice:
    """Keeps each token's offset in the prompt and its continuation, in characters."""

    def __init__(self, prompt: str, added: int, echo: bool) -> None:
        self.prompt = prompt
        self.begun = False
        self._offset = 0 if echo else len(prompt)
        self._unseen = added if echo else 0  # tokens that we added, such as a BOS, take no room
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def logprobs(self, token_bytes: Sequence[bytes], unscored: list[int], scores: list[Score]) -> Json:
        tokens = unscored + [score.token for score in scores]
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if self._unseen:
                self._unseen -= 1
            else:
                self._offset += len(self._decoder.decode(token_bytes[token]))
        best = []
        for score in scores:
            shown = score.best | {score.token: score.logprob}
            best.append({token_text(token_bytes[token]): logprob for token, logprob in shown.items()})
        nulls = [None] * len(unscored)
        return {
            "tokens": [token_text(token_bytes[token]) for token in tokens],
            "token_logprobs": [*nulls, *(score.logprob for score in scores)],
            "top_logprobs": [*nulls, *best],
            "text_offset": offsets,
        }
