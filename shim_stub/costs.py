"""How long the stub vLLM pretends that its work takes, in seconds."""

from dataclasses import dataclass

from shim_stub.scheduler import Step


@dataclass(frozen=True)
class Costs:
    # In the API server, which does one thing at a time.
    request: float = 0.0
    tokenized_token: float = 0.0

    # In the engine. The host launches a step while the GPU computes it; the slower one decides.
    launched_step: float = 0.0
    launched_prompt: float = 0.0
    computed_token: float = 0.0
    attended_token: float = 0.0  # for each computed token, and each token before it in its prompt

    def on_host(self, step: Step) -> float:
        return self.launched_step + len(step.chunks) * self.launched_prompt

    def on_gpu(self, step: Step) -> float:
        attended = sum(len(chunk) * (chunk.start + chunk.stop) / 2 for chunk in step.chunks)
        return step.tokens * self.computed_token + attended * self.attended_token


INSTANT = Costs()

# Fitted to vLLM 0.30.0 on an H100, with a hybrid model of the real one's size.
H100 = Costs(
    request=1e-3,
    tokenized_token=2e-6,
    launched_step=55e-3,
    launched_prompt=2e-3,
    computed_token=17e-6,
    attended_token=2.4e-10,
)
