"""/v1/completions"""

import codecs
from collections.abc import Sequence

from ternkit._generate.jobs import Piece, Reply, Score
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
        language = served.language
        self._echo = request.echo
        self._spellings = served.spellings() if request.logprobs is not None else None
        replies = []
        self._choices = list[_Choice]()
        for prompt in request.prompt:
            ids = served.checked(prompt, language.prompt_ids, "prompt")
            text, added = (prompt, language.opening) if isinstance(prompt, str) else (served.tokenizer.decode(ids), [])
            for sequence in decoding.sequences(ids):
                replies.append(Reply(sequence, request.logprobs, request.echo))
                self._choices.append(_Choice(text, len(added), request.echo))
        super().__init__(served, replies, request.n)

    def choice(self, number: int, piece: Piece, streamed: bool) -> Json:
        choice = self._choices[number]
        first = int(self.jobs[number].prompt[0])
        echoed = self._echo and not choice.begun
        choice.begun = True
        logprobs = self._spellings and choice.logprobs(self._spellings, [first] if echoed else [], piece.scores)
        text = choice.prompt + piece.text if echoed else piece.text
        return {"index": number, "text": text, "logprobs": logprobs, "finish_reason": piece.finish}


class _Choice:
    """Keeps each token's offset in the prompt and its continuation, in characters."""

    def __init__(self, prompt: str, added: int, echo: bool) -> None:
        self.prompt = prompt
        self.begun = False
        self._offset, self._unseen = (0, added) if echo else (len(prompt), 0)  # a BOS that we added takes no room
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def logprobs(self, spellings: Sequence[bytes], unscored: list[int], scores: list[Score]) -> Json:
        """Nothing predicts the first token of a prompt, so that is `unscored`."""
        tokens = unscored + [score.token for score in scores]
        offsets = []
        nulls = [None] * len(unscored)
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
