"""/v1/embeddings"""

import base64
from collections.abc import Sequence

from ternkit._generate.jobs import Embedding, Piece
from ternkit._serve.answers import Answer, Json
from ternkit._serve.requests import EmbeddingRequest, check
from ternkit._serve.served import Served


class Embeddings(Answer):
    jobs: list[Embedding]

    def __init__(self, served: Served, request: EmbeddingRequest) -> None:
        super().__init__(served)
        width = served.runtime.language_model.width
        self._base64 = request.encoding_format == "base64"
        check(request.dimensions in (None, width), "dimensions", f"this model's embeddings have {width}")
        self.jobs = []
        for number, text in enumerate(request.input):
            param = f"input[{number}]"
            check(text, param, "it is empty")
            ids = served.checked(text, served.tokenizer.encode, param)
            self.jobs.append(Embedding(ids, served.runtime.first_pooled(len(ids))))

    def usage(self) -> Json:
        tokens = sum(len(job.prompt) for job in self.jobs)
        return {"prompt_tokens": tokens, "total_tokens": tokens}

    def whole(self, pieces: Sequence[Piece]) -> Json:
        vectors = [
            base64.b64encode(job.vector.astype("<f4").tobytes()).decode() if self._base64 else job.vector.tolist()
            for job in self.jobs
        ]
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return {"object": "list", "data": data, "model": self.served.name, "usage": self.usage()}
