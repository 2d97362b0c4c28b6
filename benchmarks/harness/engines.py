"""glassgpt and its peers behind the same few calls. Each imports its library only when it is loaded."""

import json
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.targets import ANY, FAITHFUL, PLAIN

WINDOW = 1024  # tokens that are scored at once
LONGEST = 4352  # tokens in any sequence


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int | None
    top_p: float | None = None
    repetition_penalty: float | None = None


GREEDY, DEFAULT, UNFILTERED = Sampling(0, None), Sampling(0.8, 50), Sampling(1.0, None)
TOP_P, PENALTY = Sampling(1.0, None, top_p=0.9), Sampling(0.8, 50, repetition_penalty=1.2)


class Engine:
    """Each call adds the time that counts to `seconds`. Generation never stops at end-of-text."""

    seconds = 0.0
    samples_for_free = False  # whether its time leaves sampling out, and so is the same at any setting

    @contextmanager
    def clock(self):
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start

    def warm_up(self, prompt):
        self.generate([prompt], 2, DEFAULT)

    def generate(self, prompts, count, sampling):
        """Return `count` new ids for each of several prompts of one length."""
        raise NotImplementedError

    def generate_late(self, prompt, count, sampling):
        """Write one token and then `count` more, timing only those."""
        raise NotImplementedError

    def score(self, ids):
        """Work out the log-probability of every token after the first."""
        raise NotImplementedError

    def logits(self, ids):
        raise NotImplementedError

    def top_tokens(self, ids, logits):
        """What greedy decoding would write after each position."""
        return logits.argmax(-1)


class Glassgpt(Engine):
    def __init__(self, path, precision, threads):
        import glassgpt

        self.lm = glassgpt.load(path, precision=precision, device="cpu", threads=threads)

    def warm_up(self, prompt):
        self.lm.warm_up()
        self.generate([prompt], 64, DEFAULT)  # it learns what drafts cost on this machine

    def generate(self, prompts, count, sampling, cold=True):
        if cold:
            self.lm.forget()
        settings = {"max_tokens": count, "seed": sum(prompts[0]), "ignore_eos": True, **vars(sampling)}
        with self.clock():
            if len(prompts) == 1:
                return [self.lm.generate(prompts[0], **settings).ids]
            return [result.ids for result in self.lm.generate_batch(prompts, **settings)]

    def generate_late(self, prompt, count, sampling):
        # The second call finds the prompt in the cache, as a conversation's next turn does. Whatever it must read
        # again counts against it.
        first = self.lm.generate(prompt, max_tokens=1, temperature=0, ignore_eos=True).ids
        self.generate([[*prompt, *first]], count, sampling, cold=False)

    def score(self, ids):
        self.lm.forget()
        with self.clock():
            self.lm.score(ids)

    def score_sentences(self, sentences):
        self.lm.forget()
        with self.clock():
            self.lm.score_batch(sentences)

    def logits(self, ids):
        return self.lm.logits(ids)

    def top_tokens(self, ids, logits):
        """Through `generate`, which looks at a shortlist of the vocabulary where `logits` looks at all of it."""
        ends = range(1, len(ids) + 1)
        return [self.lm.generate(ids[:end], 1, temperature=0, ignore_eos=True).ids[0] for end in ends]


class Transformers(Engine):
    def __init__(self, path, precision, threads):
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self.torch = torch
        config = transformers.AutoConfig.from_pretrained(path)
        if precision != "float64" and getattr(config, "activation_function", None) == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"  # the same GELU in one kernel instead of seven
        dtype = getattr(torch, precision)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(path, config=config, dtype=dtype).eval()
        self.model.generation_config = transformers.GenerationConfig()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        self.tokenizer.pad_token, self.tokenizer.padding_side = self.tokenizer.eos_token, "right"

    def generate(self, prompts, count, sampling, **options):
        if sampling.temperature:
            options |= {"do_sample": True, "temperature": sampling.temperature, "top_k": sampling.top_k or 0}
            options |= {"top_p": sampling.top_p or 1.0, "repetition_penalty": sampling.repetition_penalty or 1.0}
        with self.clock(), self.torch.inference_mode():
            ids = self.torch.tensor(prompts)
            output = self.model.generate(ids, attention_mask=self.torch.ones_like(ids), max_new_tokens=count, **options)
        return output[:, ids.shape[1] :].tolist()

    def generate_late(self, prompt, count, sampling):
        times = []

        def note_time(_, scores):
            times.append(time.perf_counter())
            return scores

        self.generate([prompt], count + 1, sampling, logits_processor=[note_time])
        self.seconds = times[-1] - times[0]

    def score(self, ids):
        with self.clock(), self.torch.inference_mode():
            self._score(self.torch.tensor([ids]))

    def score_sentences(self, sentences):
        """Sorted by length, so that little is padding."""
        with self.clock(), self.torch.inference_mode():
            texts = sorted(self.tokenizer(sentences).input_ids, key=len)
            for at in range(0, len(texts), 16):
                self._score(self.tokenizer.pad({"input_ids": texts[at : at + 16]}, return_tensors="pt").input_ids)

    def _score(self, ids):
        # Any padding is on the right, where no real token sees it, so the faster unmasked attention is correct.
        self.model(ids[:, :-1], use_cache=False).logits.log_softmax(-1).gather(2, ids[:, 1:, None])

    def logits(self, ids):
        logits = self.model(self.torch.tensor([ids]), use_cache=False).logits[0]
        return (logits.float() if logits.dtype == self.torch.bfloat16 else logits).numpy()


class CTranslate2(Engine):
    def __init__(self, path, precision, threads):
        import ctranslate2

        self.generator = ctranslate2.Generator(str(path), compute_type=precision, intra_threads=threads)
        self.vocabulary = json.loads(Path(path, "vocabulary.json").read_bytes())

    def spell(self, ids):
        return [self.vocabulary[token] for token in ids]

    def generate(self, prompts, count, sampling, **options):
        if sampling.temperature:
            options |= {"sampling_temperature": sampling.temperature, "sampling_topk": sampling.top_k or 0}
            options |= {"sampling_topp": sampling.top_p or 1, "repetition_penalty": sampling.repetition_penalty or 1}
        tokens = [self.spell(prompt) for prompt in prompts]
        with self.clock():
            results = self.generator.generate_batch(
                tokens, max_length=count, end_token=[], include_prompt_in_result=False, **options
            )
        return [result.sequences_ids[0] for result in results]

    def generate_late(self, prompt, count, sampling):
        times = []
        self.generate([prompt], count + 1, sampling, callback=lambda _: times.append(time.perf_counter()))
        self.seconds = times[count] - times[0]

    def score(self, ids):
        with self.clock():
            self.generator.score_batch([self.spell(ids)], max_input_length=0)

    def logits(self, ids):
        return np.array(self.generator.forward_batch([ids]))[0]


class OpenVino(Engine):
    """GenAI's pipeline generates. It gives no logits, so for scoring the same model is run directly, softmax aside."""

    def __init__(self, path, precision, threads):
        import openvino
        import openvino_genai

        self.runtime, self.api, self.path = openvino, openvino_genai, path
        self.properties = {"INFERENCE_NUM_THREADS": threads}
        if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":  # it would still ask for bfloat16 and VNNI, and crash
            self.properties |= {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        self.pipeline = openvino_genai.LLMPipeline(str(path), "CPU", **self.properties)
        self.request = None

    def generate(self, prompts, count, sampling):
        config = self.api.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        if sampling.temperature:
            config.do_sample, config.temperature = True, sampling.temperature
            config.top_k, config.top_p = sampling.top_k or config.top_k, sampling.top_p or 1
            config.repetition_penalty = sampling.repetition_penalty or 1
        ids = np.array(prompts, np.int64)
        inputs = self.api.TokenizedInputs(self.runtime.Tensor(ids), self.runtime.Tensor(np.ones_like(ids)))
        with self.clock():
            self.result = self.pipeline.generate(inputs, config)
        return self.result.tokens

    def generate_late(self, prompt, count, sampling):
        self.generate([prompt], count + 1, sampling)
        times = self.result.perf_metrics.raw_metrics.m_new_token_times  # in milliseconds
        self.seconds = (times[-1] - times[-1 - count]) / 1000

    def score(self, ids):
        self.logits(ids[:-1])

    def logits(self, ids):
        if self.request is None:
            model = self.runtime.Core().compile_model(self.path / "openvino_model.xml", "CPU", self.properties)
            self.request, self.inputs = model.create_infer_request(), [one.any_name for one in model.inputs]
        tokens = np.array([ids], np.int64)
        values = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "beam_idx": np.zeros(1, np.int32)}
        values["position_ids"] = np.arange(len(ids))[None]
        self.request.reset_state()
        with self.clock():
            outputs = self.request.infer({name: values[name] for name in self.inputs}, share_outputs=True)
        return outputs["logits"][0].copy()


class LlamaCpp(Engine):
    """Driven through its C interface. Only llama_decode is timed: sampling and softmax cost it nothing here."""

    samples_for_free = True
    flash_attention = "ENABLED"

    def __init__(self, path, precision, threads):
        import llama_cpp

        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        self.api, self.threads, self.contexts, self.held = llama_cpp, threads, {}, []
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.batch = llama_cpp.llama_batch_init(LONGEST, 0, 1)

    def begin(self, sequences, length, keep=0):
        """Take a context for so many sequences of a length, with only its first `keep` positions filled."""
        size = max(WINDOW, 256 * sequences) if length <= WINDOW else LONGEST
        if (sequences, size) not in self.contexts:
            settings = self.api.llama_context_default_params()
            settings.n_ctx, settings.n_batch, settings.n_seq_max = size, size, sequences
            settings.n_threads = settings.n_threads_batch = self.threads
            settings.flash_attn_type = getattr(self.api, f"LLAMA_FLASH_ATTN_TYPE_{self.flash_attention}")
            self.contexts[sequences, size] = self.api.llama_init_from_model(self.model, settings)
        self.context, self.held = self.contexts[sequences, size], []
        if keep:
            self.api.llama_memory_seq_rm(self.api.llama_get_memory(self.context), 0, keep, -1)
        else:
            self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)

    def read(self, sequences, start, rows):
        """Read tokens of each sequence, and return where in the batch the last `rows` of each are."""
        batch, wanted = self.batch, []
        batch.n_tokens = 0
        for sequence, tokens in enumerate(sequences):
            for offset, token in enumerate(tokens):
                at = batch.n_tokens
                batch.token[at], batch.pos[at] = token, start + offset
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                batch.logits[at] = offset >= len(tokens) - rows
                wanted += [at] * batch.logits[at]
                batch.n_tokens += 1
        with self.clock():
            status = self.api.llama_decode(self.context, batch)
            self.api.llama_synchronize(self.context)
        if status:
            raise RuntimeError(f"llama_decode returned {status}")
        return wanted

    def sampler(self, sampling):
        api = self.api
        chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_top_k(sampling.top_k or 0))
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_temp(sampling.temperature))
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_dist(0))
        return chain

    def generate(self, prompts, count, sampling):
        self.begin(len(prompts), len(prompts[0]) + count)
        return self.write(self.read(prompts, 0, 1), len(prompts[0]), count, sampling)

    def generate_late(self, prompt, count, sampling):
        known = int(np.not_equal(self.held, prompt).argmax()) if len(self.held) == len(prompt) else 0
        self.begin(1, len(prompt) + count, known)
        rows = self.read([prompt[known:]], known, 1)
        self.seconds, self.held = 0.0, prompt
        self.write(rows, len(prompt), count + 1, sampling)

    def write(self, rows, start, count, sampling):
        sampler, steps = self.sampler(sampling), []
        for step in range(count):
            if step:
                rows = self.read([[token] for token in steps[-1]], start + step - 1, 1)
            steps.append([self.api.llama_sampler_sample(sampler, self.context, row) for row in rows])
        self.api.llama_sampler_free(sampler)
        return np.transpose(steps).tolist()

    def score(self, ids):
        self.begin(1, len(ids))
        self.read([ids[:-1]], 0, len(ids) - 1)

    def logits(self, ids):
        self.begin(1, len(ids))
        self.read([ids], 0, len(ids))
        return np.ctypeslib.as_array(self.api.llama_get_logits(self.context), (len(ids), self.vocab_size)).copy()


class LlamaCppUnfused(LlamaCpp):
    """Without flash attention, which is the slower way for some rows."""

    flash_attention = "DISABLED"


@dataclass(frozen=True)
class Entry:
    label: str
    kind: type[Engine]
    precision: str
    package: str
    groups: tuple[str, ...] = ()  # the sets of peers that it belongs to

    @property
    def ours(self):
        return self.kind is Glassgpt


LLAMA, BOTH = "llama_cpp_python", (FAITHFUL, ANY)
ENGINES = {
    "exact": Entry("glassgpt exact", Glassgpt, "exact", "glassgpt"),
    "int8": Entry("glassgpt int8", Glassgpt, "int8", "glassgpt"),
    "llama-f32": Entry("llama.cpp F32", LlamaCpp, "F32", LLAMA, BOTH),
    "llama-f16": Entry("llama.cpp F16", LlamaCpp, "F16", LLAMA, BOTH),
    "llama-f16-unfused": Entry("llama.cpp F16, no flash attention", LlamaCppUnfused, "F16", LLAMA, BOTH),
    "llama-q8": Entry("llama.cpp Q8_0", LlamaCpp, "Q8_0", LLAMA, (ANY,)),
    "llama-q8-unfused": Entry("llama.cpp Q8_0, no flash attention", LlamaCppUnfused, "Q8_0", LLAMA, (ANY,)),
    "llama-q4": Entry("llama.cpp Q4_0", LlamaCpp, "Q4_0", LLAMA),  # too poor to be a rival; it is in the picture
    "ct2-f32": Entry("CTranslate2 float32", CTranslate2, "float32", "ctranslate2", BOTH),
    "ct2-int8": Entry("CTranslate2 int8", CTranslate2, "int8", "ctranslate2", (ANY,)),
    "ov-f32": Entry("OpenVINO float32", OpenVino, "fp32", "openvino_genai", BOTH),
    "ov-f16": Entry("OpenVINO F16", OpenVino, "fp16", "openvino_genai", BOTH),
    "ov-int8": Entry("OpenVINO int8", OpenVino, "int8", "openvino_genai", (ANY,)),
    "hf-f32": Entry("transformers float32", Transformers, "float32", "transformers", (*BOTH, PLAIN)),
    "hf-bf16": Entry("transformers bfloat16", Transformers, "bfloat16", "transformers", BOTH),
}
REFERENCE = Entry("transformers float64", Transformers, "float64", "transformers")
