"""The decoding loop for greedy search and sampling, in place of transformers' `_sample`."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import generation
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerationMixin

from fuselet.integrations.decoding import forward, processors, sampling
from fuselet.integrations.decoding.cache import why_foreign, why_unusable
from fuselet.integrations.decoding.decoder import Decoder, Session
from fuselet.integrations.decoding.state import left_alone
from fuselet.runtime.private import modules

# The loop does the work of these.
_REPLACED = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_GENERATE = frozenset(inspect.signature(GenerationMixin.generate).parameters) | {"trust_remote_code"}
_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


def generate(decoder: Decoder, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """transformers' `generate` prepares the call, and runs `_sample` as its `custom_generate`."""
    plain = functools.partial(type(model).generate, model, *args, **kwargs)
    if len(args) > 2 or kwargs.get("custom_generate") is not None:
        return plain()
    options = {name: value for name, value in kwargs.items() if name not in _GENERATE}
    given = args[1] if args[1:] else kwargs.get("generation_config")
    assistant, streamer = kwargs.get("assistant_model"), kwargs.get("streamer")
    extras = model._extract_generation_mode_kwargs(None, options, kwargs.get("synced_gpus"), assistant, None)
    config = model._prepare_generation_config(given, **options)[0]
    if (mode := config.get_generation_mode(assistant).value) not in ("greedy_search", "sample"):
        decoder.state.decline(f"it runs {mode.replace('_', ' ')}")
        with left_alone():
            return plain()
    if any(value is not False for value in extras.values()):
        return plain()

    def run(model: Any, input_ids: Tensor, **model_kwargs: Any) -> Any:
        return _sample(decoder, streamer, model, input_ids, **model_kwargs)

    return plain(custom_generate=run)


def _sample(
    decoder: Decoder,
    streamer: Any,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> Any:
    """Whatever it does not know is left to transformers' loop, whose calls still get the executable."""
    config, kinds = generation_config, list(map(type, stopping_criteria))
    has_ends = kinds == [generation.MaxLengthCriteria, generation.EosTokenCriteria]
    ends = stopping_criteria[1].eos_token_id.flatten().tolist() if has_ends else []
    settings = processors.settings_of(logits_processor, input_ids, ends, config.do_sample)
    is_known = has_ends or kinds == [generation.MaxLengthCriteria]
    if not (settings and is_known and _is_plain(decoder, model, input_ids, config, inputs)):
        arguments = input_ids, logits_processor, stopping_criteria, config
        return type(model)._sample(model, *arguments, streamer=streamer, **inputs)

    pad = int(config._pad_token_tensor) if has_ends else 0
    sampler = sampling.Sampler(
        settings, config.do_sample, processors.penalised(logits_processor, input_ids), ends, pad
    )
    steps = _Steps(decoder, model, input_ids, inputs, stopping_criteria[0].max_length)
    try:
        new = _run(steps, sampler, steps.prefill(config), ends, stopping_criteria[0], streamer)
        stopping_criteria[0](input_ids.new_empty(0, steps.prompt + len(new) - 1), None)  # for its warning
    finally:
        steps.finish(is_wanted=config.return_dict_in_generate)
    if streamer is not None:
        streamer.end()
    sequences = torch.cat([input_ids, torch.tensor(new, device=input_ids.device).T], 1)
    if config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(**{"sequences": sequences, decoder.cache_name: steps.cache})
    return sequences


def _is_plain(decoder: Decoder, model: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any]) -> bool:
    tensors = ("attention_mask", "position_ids")
    options = {name: value for name, value in inputs.items() if name not in (*tensors, decoder.cache_name)}
    return (
        all(getattr(getattr(model, x), "__func__", None) is getattr(GenerationMixin, x) for x in _REPLACED)
        and not any(getattr(config, name) for name in _OUTPUTS)
        and not forward.why_unusual(model, {**options, "return_dict": True})
        and not modules.has_hooks(model)
        and not why_foreign(inputs.get(decoder.cache_name))
        and all(inputs.get(name) is None or inputs[name].dim() == 2 for name in tensors)
        and (input_ids.dtype, input_ids.device) == (torch.int64, model.device)
    )


def _run(
    steps: _Steps, sampler: sampling.Sampler, logits: Tensor, ends: list[int], limit: Any, streamer: Any
) -> Any:
    """Gives the tokens of each step. A GPU is given the next forward before the host waits for a token."""
    new: list[list[int]] = []
    is_open = [True] * len(logits)
    on_host = torch.empty(len(logits), 1, dtype=torch.int64, pin_memory=logits.is_cuda)
    while True:
        tokens, reported = sampler.choose(logits)
        length = steps.prompt + len(new) + 1
        on_host.copy_(reported, non_blocking=True)
        early = None
        if logits.is_cuda:
            copied = torch.cuda.current_stream(logits.device).record_event()
            # Past the model's last position, a step that nobody wants could fail.
            if length < min(limit.max_length, limit.max_position_embeddings or limit.max_length):
                early = steps.forward(tokens, is_early=True)
            copied.synchronize()
        new.append(chosen := on_host.flatten().tolist())
        if sampling.INVALID in chosen:
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
        if streamer is not None:
            streamer.put(torch.tensor(chosen))
        is_open = [was and token not in ends for was, token in zip(is_open, chosen, strict=True)]
        if length >= limit.max_length or not any(is_open):
            return new
        logits = steps.forward(tokens, is_early=False) if early is None else steps.keep(early)


class _Steps:
    """Runs the model on one token after another: as an executable, or else by its own forward."""

    def __init__(
        self, decoder: Decoder, model: Any, prompt: Tensor, inputs: dict[str, Any], most: int
    ) -> None:
        self._decoder, self._model, self._inputs, self._prompt = decoder, model, inputs, prompt
        self.prompt, self._most, self._count = prompt.shape[1], most, 0
        self._session: Session | None = None
        self._is_users = getattr(inputs[decoder.cache_name], "_is_user_defined", False)
        self._is_ahead = False

    def prefill(self, config: Any) -> Tensor:
        inputs = self._inputs
        output = self._model._prefill(self._prompt, config, inputs)
        self.cache = output.get(self._decoder.cache_name, inputs[self._decoder.cache_name])
        self._mask, self._positions = inputs.get("attention_mask"), inputs.get("position_ids")
        self._positions = None if self._positions is None else self._positions[:, -1:].contiguous()
        self._first = self.cache.get_seq_length()
        tensors = self._prompt[:, :1], self._mask, self._positions
        self._fits = not why_foreign(self.cache) and forward.fits(self.cache, *tensors, self._first)
        if not self._fits:
            self._decoder.state.decline(why_foreign(self.cache) or why_unusable(self.cache) or forward.UNFIT)
        return output.logits[:, -1].to(self._prompt.device)  # type: ignore[no-any-return]

    def forward(self, tokens: Tensor, *, is_early: bool) -> Any:
        """A step that `is_early` may turn out not to be wanted, so it runs only if it can be undone."""
        if self._session and self._session.cache.length == self._session.cache.capacity:
            self._close(stores=True)
        if self._session is None and not is_early and self._fits:
            self._open()
        if session := self._session:
            session.cache.feed(tokens, self._positions, self._count + 1)
            if output := self._decoder.step(self._model, session, self._positions is not None, trusts=True):
                self._is_ahead = True
                return output.logits[:, -1] if is_early else self.keep(output.logits[:, -1])
            self._close(stores=True)
        return None if is_early else self.keep(self._own_forward(tokens))

    def keep(self, logits: Tensor) -> Tensor:
        self._is_ahead, self._count = False, self._count + 1
        return logits

    def finish(self, *, is_wanted: bool) -> None:
        if self._session:
            self._session.cache.length -= self._is_ahead
            self._close(stores=is_wanted or self._is_users)

    def _open(self) -> None:
        longest = self._first + self._most - self.prompt
        self._session = session = self._decoder.open(self._model, self.cache, longest)
        self._fits = session is not None
        if session:
            session.cache.mask.fill_(True)
            if self._mask is not None:
                session.cache.mask[:, : self._first] = self._mask
            if not self._is_users:  # Nobody sees it until it is stored again.
                for layer in self.cache.layers:
                    layer.keys = layer.values = None

    def _close(self, *, stores: bool) -> None:
        assert self._session
        session, self._session = self._session, None
        with self._decoder.closing(session):
            if stores:
                session.cache.store(self.cache, copies=True)

    def _own_forward(self, tokens: Tensor) -> Tensor:
        model, inputs, count = (
            self._model,
            {**self._inputs, self._decoder.cache_name: self.cache},
            self._count + 1,
        )
        if self._mask is not None:
            inputs["attention_mask"] = torch.cat([self._mask, self._mask.new_ones(len(tokens), count)], 1)
        if self._positions is not None:
            inputs["position_ids"] = self._positions + count
        with left_alone():
            output = model(**model.prepare_inputs_for_generation(tokens, **inputs), return_dict=True)
        return output.logits[:, -1].to(tokens.device)  # type: ignore[no-any-return]
