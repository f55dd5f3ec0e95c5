"""/v1/completions"""

import codecs
from collections.abc import Sequence

from ternkit._serve.answers import Generation, Json, token_text
from ternkit._serve.jobs import Piece, Reply, Score
from ternkit._serve.requests import MAX_REPLIES, CompletionRequest, check
from ternkit._serve.served import Served
from ternkit._text.tokenizer import TextStream


class Completion(Generation):
    jobs: list[Reply]

    def __init__(self, served: Served, request: CompletionRequest) -> None:
        super().__init__(served, request.n, "cmpl", "text_completion", "text_completion")
        check(len(request.prompt) * request.n <= MAX_REPLIES, "prompt", f"prompts times n may be {MAX_REPLIES} at most")
        tokenizer, self._echo = served.tokenizer, request.echo
        self._spellings = served.spellings() if request.logprobs is not None else None
        self.jobs, self._choices = [], list[_Choice]()
        for prompt in request.prompt:
            given = tokenizer._prompt(served.short(prompt, "prompt")) if isinstance(prompt, str) else prompt
            ids = served.checked(given, "prompt")
            text = prompt if isinstance(prompt, str) else tokenizer.decode(ids)
            added = len(tokenizer._opening()) if isinstance(prompt, str) else 0
            for sequence in served.sequences(request, ids, request.max_tokens):
                self.jobs.append(
                    Reply(sequence, TextStream(tokenizer, given), request.stop, request.logprobs, request.echo)
                )
                self._choices.append(_Choice(text, added, request.echo))

    def choice(self, number: int, piece: Piece, streamed: bool) -> Json:
        choice, first = self._choices[number], int(self.jobs[number].prompt[0])
        echoed, choice.begun = self._echo and not choice.begun, True
        logprobs = self._spellings and choice.logprobs(self._spellings, [first] if echoed else [], piece.scores)
        text = choice.prompt + piece.text if echoed else piece.text
        return {"index": number, "text": text, "logprobs": logprobs, "finish_reason": piece.finish}


class _Choice:
    """Keeps each token's offset in the prompt and its continuation, in characters."""

    def __init__(self, prompt: str, added: int, echo: bool) -> None:
        self.prompt, self.begun = prompt, False
        self._offset, self._unseen = (0, added) if echo else (len(prompt), 0)  # a BOS that we added takes no room
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def logprobs(self, spellings: Sequence[bytes], unscored: list[int], scores: list[Score]) -> Json:
        """Nothing predicts the first token of a prompt, so that is `unscored`."""
        tokens, offsets, nulls = unscored + [score.token for score in scores], [], [None] * len(unscored)
        for token in tokens:
            offsets.append(self._offset)
            if self._unseen:
                self._unseen -= 1
            else:
                self._offset += len(self._decoder.decode(spellings[token]))
        best = [
            {
                token_text(spellings[token]): value
                for token, value in (score.best | {score.token: score.logprob}).items()
            }
            for score in scores
        ]
        return {
            "tokens": [token_text(spellings[token]) for token in tokens],
            "token_logprobs": [*nulls, *(score.logprob for score in scores)],
            "top_logprobs": [*nulls, *best],
            "text_offset": offsets,
        }
