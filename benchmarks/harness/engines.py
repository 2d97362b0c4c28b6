"""glassgpt and its peers behind the same few calls. Each imports its library only when it is loaded."""

import json
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CONTEXT, STRIDE = 1024, 512


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int | None


GREEDY, DEFAULT, UNFILTERED = Sampling(0, None), Sampling(0.8, 50), Sampling(1.0, None)


def windows(ids):
    """How a long text is scored: yield the tokens to read, and the targets of the last of them."""
    done = 0
    while done < len(ids) - 1:
        end = min(done + (STRIDE if done else CONTEXT), len(ids) - 1)
        yield ids[max(0, end - CONTEXT) : end], ids[done + 1 : end + 1]
        done = end


class Engine:
    """Each call adds the time that counts to `seconds`. Generation never stops at end-of-text."""

    seconds = 0.0

    @contextmanager
    def clock(self):
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start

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


class Glassgpt(Engine):
    def __init__(self, path, precision, threads):
        import glassgpt

        self.lm = glassgpt.load(path, precision=precision, device="cpu", threads=threads)

    def generate(self, prompts, count, sampling):
        settings = {"max_tokens": count, "seed": sum(prompts[0]), "ignore_eos": True, **vars(sampling)}
        with self.clock():
            if len(prompts) == 1:
                return [self.lm.generate(prompts[0], **settings).ids]
            return [result.ids for result in self.lm.generate_batch(prompts, **settings)]

    def generate_late(self, prompt, count, sampling):
        # The second call finds the prompt in the cache, as a conversation's next turn does. Whatever it must read
        # again counts against it.
        first = self.lm.generate(prompt, max_tokens=1, temperature=0, ignore_eos=True).ids
        self.generate([[*prompt, *first]], count, sampling)

    def score(self, ids):
        with self.clock():
            self.lm.score(ids, stride=STRIDE)

    def score_sentences(self, sentences):
        with self.clock():
            self.lm.score_batch(sentences)

    def logits(self, ids):
        return self.lm.logits(ids)


class Transformers(Engine):
    def __init__(self, path, precision, threads):
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self.torch = torch
        # The same GELU in one kernel, where the published config spells it out in seven.
        tuning = {} if precision == "reference" else {"activation_function": "gelu_pytorch_tanh"}
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        self.model = transformers.GPT2LMHeadModel.from_pretrained(path, dtype=dtype, **tuning).eval()
        self.model.generation_config.eos_token_id = None
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path, pad_token="<|endoftext|>")

    def generate(self, prompts, count, sampling, **options):
        if sampling.temperature:
            options |= {"do_sample": True, "temperature": sampling.temperature, "top_k": sampling.top_k or 0}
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
            for tokens, targets in windows(ids):
                logits = self.model(self.torch.tensor([tokens]), logits_to_keep=len(targets), use_cache=False).logits
                logits[0].log_softmax(-1)[range(len(targets)), targets]

    def score_sentences(self, sentences):
        """One padded batch."""
        with self.clock(), self.torch.inference_mode():
            ids = self.tokenizer(sentences, padding=True, return_tensors="pt").input_ids
            # Padding is on the right, where no real token sees it, so the faster unmasked attention is correct.
            self.model(ids[:, :-1], use_cache=False).logits.log_softmax(-1).gather(2, ids[:, 1:, None])

    def logits(self, ids):
        return self.model(self.torch.tensor([ids]), use_cache=False).logits[0].float().numpy()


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
            for tokens, targets in windows(ids):
                self.generator.score_batch([self.spell([*tokens, targets[-1]])], max_input_length=0)

    def logits(self, ids):
        return np.array(self.generator.forward_batch([ids]))[0]


class LlamaCpp(Engine):
    """Driven through its C interface. Only llama_decode is timed: sampling and softmax cost it nothing here."""

    def __init__(self, path, precision, threads):
        import llama_cpp

        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        self.api, self.threads, self.contexts = llama_cpp, threads, {}
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.batch = llama_cpp.llama_batch_init(CONTEXT, 0, 1)

    def begin(self, sequences, late=False):
        if (sequences, late) not in self.contexts:
            settings = self.api.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max = max(CONTEXT, 256 * sequences), sequences
            settings.n_threads = settings.n_threads_batch = self.threads
            # Its flash attention is the faster way everywhere but in decoding far into the context.
            settings.flash_attn_type = getattr(self.api, f"LLAMA_FLASH_ATTN_TYPE_{'DISABLED' if late else 'ENABLED'}")
            self.contexts[sequences, late] = self.api.llama_init_from_model(self.model, settings)
        self.context = self.contexts[sequences, late]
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

    def generate(self, prompts, count, sampling, late=False):
        self.begin(len(prompts), late)
        sampler, steps = self.sampler(sampling), []
        rows = self.read(prompts, 0, 1)
        if late:
            self.seconds = 0.0
        for step in range(count):
            if step:
                rows = self.read([[token] for token in steps[-1]], len(prompts[0]) + step - 1, 1)
            steps.append([self.api.llama_sampler_sample(sampler, self.context, row) for row in rows])
        self.api.llama_sampler_free(sampler)
        return np.transpose(steps).tolist()

    def generate_late(self, prompt, count, sampling):
        self.generate([prompt], count + 1, sampling, late=True)

    def score(self, ids):
        for tokens, targets in windows(ids):
            self.begin(1)
            self.read([tokens], 0, len(targets))

    def logits(self, ids):
        self.begin(1)
        self.read([ids], 0, len(ids))
        return np.ctypeslib.as_array(self.api.llama_get_logits(self.context), (len(ids), self.vocab_size)).copy()


@dataclass(frozen=True)
class Entry:
    label: str
    kind: type[Engine]
    precision: str
    package: str
    weight_bytes: float  # on average; Q4_0 keeps a 6-bit head
    groups: tuple[str, ...] = ()  # the sets of peers that it belongs to

    @property
    def ours(self):
        return self.kind is Glassgpt


FAITHFUL, ANY, PLAIN = "the faithful peer", "any peer", "transformers"
ENGINES = {
    "exact": Entry("glassgpt exact", Glassgpt, "exact", "glassgpt", 4),
    "int8": Entry("glassgpt int8", Glassgpt, "int8", "glassgpt", 1),
    "llama-f32": Entry("llama.cpp F32", LlamaCpp, "F32", "llama_cpp_python", 4, (FAITHFUL, ANY)),
    "llama-f16": Entry("llama.cpp F16", LlamaCpp, "F16", "llama_cpp_python", 2, (FAITHFUL, ANY)),
    "llama-q8": Entry("llama.cpp Q8_0", LlamaCpp, "Q8_0", "llama_cpp_python", 34 / 32, (ANY,)),
    "llama-q4": Entry("llama.cpp Q4_0", LlamaCpp, "Q4_0", "llama_cpp_python", 0.65),  # too poor to be a rival
    "ct2-f32": Entry("CTranslate2 float32", CTranslate2, "float32", "ctranslate2", 4, (FAITHFUL, ANY)),
    "ct2-int8": Entry("CTranslate2 int8", CTranslate2, "int8", "ctranslate2", 1, (ANY,)),
    "hf-f32": Entry("transformers float32", Transformers, "float32", "transformers", 4, (FAITHFUL, ANY, PLAIN)),
    "hf-bf16": Entry("transformers bfloat16", Transformers, "bfloat16", "transformers", 2, (ANY,)),
}
REFERENCE = Entry("transformers as published", Transformers, "reference", "transformers", 4)
