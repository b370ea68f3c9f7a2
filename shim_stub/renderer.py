"""The prompt that the model reads, behind the names that the vendor's shim file offers.

This file imports nothing of its package, because the gateway loads it by path as `FRONT_SHIM_FILE`.
Like the vendor's renderer it escapes nothing and never trims.
"""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

QUESTION_TYPES = ("choice", "noul", "score")
# What the chat template writes for an image. vLLM repeats the pad once for each of its tokens.
VISION_SLOT = "<|vision_start|><|image_pad|><|vision_end|>"

_FIXED_PROMPT_SETTINGS = {"layout": "plain", "chat_template": True, "enable_thinking": False}


class Unprocessable(ValueError):
    """A request that cannot be answered: 422."""


class BadRequest(ValueError):
    """A request that asks nothing, or asks for an unknown effort: 400."""


class UpstreamError(RuntimeError):
    """A failure of vLLM, reported under `status`."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


def render_state(state: Any, compact: bool) -> str:
    if compact:
        return _as_text(state, ensure_ascii=False, separators=(",", ":"))
    return _as_text(state, indent=1)


def common_prefix_len(seqs: Sequence[list[int]]) -> int:
    """How many tokens all lists begin with. A list on its own shares nothing."""
    if len(seqs) < 2:
        return 0
    # What the first and the last in sorted order share, all lists between them share too.
    first = min(seqs)
    last = max(seqs)
    for position, token in enumerate(first):
        if token != last[position]:
            return position
    return len(first)


class Contract:
    """A parsed serve config, and the prompts that follow from it."""

    def __init__(self, cfg: Mapping[str, Any], env: Mapping[str, str] = os.environ) -> None:
        prompt = cfg["prompt"]
        for key, supported in _FIXED_PROMPT_SETTINGS.items():
            if prompt.get(key, supported) != supported:
                raise ValueError(f"the stub needs prompt.{key} to be {json.dumps(supported)}")
        self.model: str = cfg["model"]
        self.system: str = prompt.get("system") or ""
        self.prefill: str = prompt.get("prefill", "Answer:")
        self.state_compact = bool(prompt.get("state_compact", True))
        self.max_state_tokens = int(prompt.get("max_state_tokens", 32000))
        self.default_instructions: str = prompt.get(
            "default_instructions", "Answer the question below."
        )

        labels = cfg["labels"]
        if not isinstance(labels, list) or len(set(labels)) < len(labels):
            raise ValueError("labels must be a list without repeats")
        self.labels: list[str] = labels[: cfg.get("max_options")]

        temperature = env.get("SHIM_TEMPERATURE") or cfg["temperature"]
        if not isinstance(temperature, dict):
            temperature = dict.fromkeys(QUESTION_TYPES, temperature)
        self.temperature_by_type = {kind: float(temperature[kind]) for kind in QUESTION_TYPES}
        if min(self.temperature_by_type.values()) <= 0:
            raise ValueError("temperature must be above 0")
        self.noul_floor = float(env.get("SHIM_NOUL_FLOOR") or cfg["noul_floor"])
        if self.noul_floor != 0 and not 0.5 < self.noul_floor < 1:
            raise ValueError("noul_floor must be 0, or between 0.5 and 1")

        image = cfg.get("image")
        self.images = isinstance(image, dict)
        limits = image if isinstance(image, dict) else {}
        self.max_images = int(limits.get("max_images", 4))
        self.max_pixels = int(limits.get("max_pixels") or 0)  # 0 leaves it to vLLM
        self.image_temperature = float(limits.get("temperature", temperature["choice"]))

    def question_prompt(
        self, state_text: str, q: Mapping[str, Any], qid: str = "q"
    ) -> tuple[str, list[str], list[str], list[str]]:
        """The prompt for one question, with its options' names, descriptions and labels."""
        user_text, names, descriptions, labels = self.question_parts(state_text, q, qid)
        return self._prompt(user_text), names, descriptions, labels

    def image_prompt(
        self, state_text: str, q: Mapping[str, Any], image_urls: Sequence[str], qid: str = "q"
    ) -> tuple[list[dict[str, Any]], str, list[str], list[str], list[str]]:
        """Chat messages with the images ahead of the record, then what `question_prompt` gives."""
        user_text, names, descriptions, labels = self.question_parts(state_text, q, qid)
        parts: list[dict[str, Any]] = [
            {"type": "image_url", "image_url": {"url": url}} for url in image_urls
        ]
        parts.append({"type": "text", "text": user_text.strip()})
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": parts},
            {"role": "assistant", "content": self.prefill},
        ]
        if self.system:
            messages.insert(0, {"role": "system", "content": self.system.strip()})
        prompt = self._prompt(VISION_SLOT * len(image_urls) + user_text)
        return messages, prompt, names, descriptions, labels

    def question_parts(
        self, state_text: str, q: Mapping[str, Any], qid: str = "q"
    ) -> tuple[str, list[str], list[str], list[str]]:
        """The user's turn for one question, with its options' names, descriptions and labels."""
        options = _options(q, qid)
        if len(options) > len(self.labels):
            raise Unprocessable(
                f"question {qid} has {len(options)} options, and the limit is {len(self.labels)}"
            )
        labels = self.labels[: len(options)]
        instructions = _as_text(q.get("instructions", ""), indent=1).lstrip()
        lines = [
            f"record: {state_text}",
            f"question: {instructions or self.default_instructions}",
            "options:",
        ]
        for label, (name, description) in zip(labels, options.items(), strict=True):
            lines.append(f"{label}) {name}: {description}")
        return "\n".join(lines), list(options), list(options.values()), labels

    def _prompt(self, user_text: str) -> str:
        turns = [("system", self.system)] if self.system else []
        turns.append(("user", user_text))
        return render_turns(turns) + self.prefill


def render_turns(turns: Sequence[tuple[str, str]]) -> str:
    """Qwen's chat template with thinking off, up to where the assistant starts to speak."""
    history = "".join(
        f"<|im_start|>{role}\n{content.strip()}<|im_end|>\n" for role, content in turns
    )
    return history + "<|im_start|>assistant\n<think>\n\n</think>\n\n"


def _options(question: Mapping[str, Any], qid: str) -> dict[str, str]:
    """Descriptions by option name, in the order that decides the labels."""
    kind = question.get("type", "choice")
    criteria = question.get("criteria")
    if kind == "choice":
        if not criteria or not isinstance(criteria, dict):
            raise _bad_criteria(qid, kind, "a non-empty object")
        options = {name: name if text is None else text for name, text in criteria.items()}
    elif kind == "score":
        if not criteria or not isinstance(criteria, list):
            raise _bad_criteria(qid, kind, "a non-empty list")
        options = {str(level): text for level, text in enumerate(criteria)}
    elif kind == "noul":
        if criteria and not isinstance(criteria, dict):
            raise _bad_criteria(qid, kind, "an object")
        options = {
            "true": _noul_option(criteria or {}, "true", "yes", default="the statement holds"),
            "false": _noul_option(criteria or {}, "false", "no", default="it does not"),
        }
    else:
        raise Unprocessable(
            f"question {qid} has the unknown type {kind!r}; use choice, noul or score"
        )
    return {name: _as_text(text, ensure_ascii=False) for name, text in options.items()}


def _noul_option(criteria: Mapping[str, Any], name: str, alias: str, *, default: str) -> Any:
    text = criteria.get(name, criteria.get(alias))
    return default if text in (None, "") else text


def _bad_criteria(qid: str, kind: str, shape: str) -> Unprocessable:
    return Unprocessable(f"question {qid}: the criteria of a {kind} question are {shape}")


def _as_text(value: Any, **json_style: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, **json_style)
