"""tools/make_tokens.py, with real tokenizers. Run it with ./dev models."""

import functools
import gzip
import json
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import tokenizers
import transformers
from support import IGNORED, download, make_tokens, read_tokens
from tessera_tokens import encoder, inputs

TEXT = "Café au lait,\n\n  s'il vous plaît: 12345 cups.\nThat's   all\tfor now!\n"
CHAT = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Good day."},
    {"role": "user", "content": "2 + 2?"},
    {"role": "assistant", "content": "Four."},
]


class MakeTokens(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.gpt2 = download("distilbert/distilgpt2", weights=False)
        cls.chat = download("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
        cls.load = staticmethod(functools.cache(transformers.AutoTokenizer.from_pretrained))
        patch = mock.patch.object(transformers.AutoTokenizer, "from_pretrained", cls.load)
        patch.start()
        cls.addClassCleanup(patch.stop)

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.output = self.folder / "out.tokens"

    def run_tool(self, name, content, *options, model=None):
        path = self.folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return make_tokens("--model", model or self.gpt2, "--output", self.output, path, *options)

    def tokens(self, *arguments, model=None):
        self.assertEqual(self.run_tool(*arguments, model=model), (0, ""))
        return read_tokens(self.output)

    def learnt(self, record, *options, model):
        _, targets = self.tokens("a.jsonl", json.dumps(record), *options, model=model)
        return self.load(model).decode([each for each in targets if each != IGNORED])

    def marking_tokenizer(self):
        """Like Llama 2's, it starts a text with <s> and a mark."""
        core = tokenizers.Tokenizer(tokenizers.models.BPE())
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=40, special_tokens=["<s>", "</s>"], show_progress=False
        )
        core.train_from_iterator([TEXT.replace("\n", " \n ").replace("\t", " \t ")], trainer)
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token="</s>"
        ).save_pretrained(self.folder / "marking")
        return self.folder / "marking"

    def test_text_in_pieces_gives_the_tokens_of_the_whole(self):
        for model in (self.gpt2, self.chat, self.marking_tokenizer()):
            tokenizer = self.load(model)
            expected = [*tokenizer.encode(TEXT * 20), tokenizer.eos_token_id]
            for size in (17, 23, 100, 10_000):
                with (
                    self.subTest(model=model, size=size),
                    mock.patch.object(encoder, "PIECE_CHARACTERS", size),
                    mock.patch.object(inputs, "CHUNK_CHARACTERS", size),
                ):
                    self.assertEqual(self.tokens("a.txt", TEXT * 20, model=model)[0], expected)

    def test_every_form_of_a_file_gives_the_same_tokens(self):
        line = json.dumps({"text": TEXT, "prompt": None}, ensure_ascii=False)
        expected = self.tokens("a.txt", TEXT)
        for name, text in {
            "a.txt": TEXT,
            "a.JSONL": f"\n{line}\n\n",
            "a.json": f"[\n{line}\n]",
        }.items():
            windows = text.replace("\n", "\r\n")
            for form in (
                (name, windows.encode("utf-8-sig")),
                (name, windows.encode("utf-8-sig"), "--encoding", "UTF8"),
                (name, windows.encode("utf-16"), "--encoding", "utf-16"),
                (name, windows.encode("cp1252"), "--encoding", "cp1252"),
                (name + ".gz", gzip.compress(text.encode())),
                (name + ".GZ", gzip.compress(text.encode())),
            ):
                with self.subTest(form):
                    self.assertEqual(self.tokens(*form), expected)

    def test_prompts_are_masked(self):
        record = {"prompt": "Six times seven is\n", "completion": 42}
        self.assertEqual(self.learnt(record, model=self.gpt2), "42<|endoftext|>")
        self.assertEqual(
            self.learnt(record, "--train-on-prompts", model=self.gpt2),
            "Six times seven is\n42<|endoftext|>",
        )

    def test_a_chat_teaches_what_the_assistant_says(self):
        self.assertEqual(
            self.learnt({"messages": CHAT}, model=self.chat),
            "Good day.<|im_end|>\nFour.<|im_end|>\n",
        )
        whole = self.load(self.chat).apply_chat_template(CHAT, return_dict=True)["input_ids"]
        self.assertEqual(read_tokens(self.output)[0], whole)
        record = {"prompt": CHAT[:3], "completion": CHAT[3:]}
        self.assertEqual(self.learnt(record, model=self.chat), "Four.<|im_end|>\n")

    def test_a_chat_that_the_assistant_opens_does_not_teach_the_system_prompt(self):
        self.assertEqual(
            self.learnt({"messages": CHAT[1:]}, model=self.chat),
            "Good day.<|im_end|>\nFour.<|im_end|>\n",
        )

    def test_text_parts_are_joined_and_a_weight_of_0_is_not_learnt(self):
        parts = [{"type": "text", "text": text} for text in ("Fo", "ur.")]
        messages = [CHAT[0], {**CHAT[1], "weight": 0}, CHAT[2], {**CHAT[3], "content": parts}]
        record = {"messages": messages}
        self.assertEqual(self.learnt(record, model=self.chat), "Four.<|im_end|>\n")
        with_prompts = self.learnt(record, "--train-on-prompts", model=self.chat)
        self.assertIn("Hello", with_prompts)
        self.assertNotIn("Good day", with_prompts)
        parts.append({"type": "image_url"})
        status, errors = self.run_tool("a.jsonl", json.dumps(record), model=self.chat)
        self.assertEqual(status, 2)
        self.assertIn("image_url", errors)

    def test_bad_input_is_named_and_leaves_the_older_file(self):
        older = self.tokens("a.txt", TEXT)
        for name, content, message in (
            ("a.txt", TEXT.encode("cp1252"), "--encoding"),
            ("a.txt", TEXT.encode("utf-16"), "--encoding utf-16"),
            ("a.txt", "plain".encode("utf-16-le"), "UTF-16"),
            ("a.txt", "", "nothing to learn"),
            ("a.csv", "prompt,completion", "JSON lines"),
            ("a.txt.gz", "plain", "gzip"),
            ("a.txt", gzip.compress(b"plain"), "end its name in .gz"),
            ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1"),
            ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2"),
            ("a.jsonl", '{"text": "a"}\n{"question": "a"}', "line 2: the record has ['question']"),
            ("a.jsonl", '{"prompt": "a", "completion": NaN}', "line 1: skipped"),
            ("a.jsonl", '{"text": ["a"]}', '"text" must be text'),
            ("a.jsonl", '{"text": "\\ud800"}', "surrogates"),
            ("a.jsonl", json.dumps({"messages": CHAT}), "no chat template"),
        ):
            with self.subTest(content):
                status, errors = self.run_tool(name, content)
                self.assertEqual(status, 2)
                self.assertIn(message, errors)
                self.assertEqual(read_tokens(self.output), older)
                self.assertEqual(list(self.folder.glob("*.partial")), [])

    def test_input_past_a_limit_is_refused(self):
        with mock.patch.object(inputs, "MAX_RECORD_CHARACTERS", 20):
            record = json.dumps({"text": TEXT})
            self.assertIn("line 1: the record has over 20", self.run_tool("a.jsonl", record)[1])
            short = [{"text": "a b"}] * 9
            self.assertEqual(len(self.tokens("a.json", json.dumps(short))[0]), 27)

    def test_a_folder_without_a_tokenizer_is_refused(self):
        (self.folder / "config.json").write_text('{"model_type": "gpt2"}')
        self.assertIn("tokenizer files", self.run_tool("a.txt", TEXT, model=self.folder)[1])

    def test_only_a_token_file_is_replaced(self):
        self.output = self.folder / "a.txt"
        self.assertIn("choose another name", self.run_tool("a.txt", TEXT)[1])
        self.assertEqual(self.output.read_text(encoding="utf-8"), TEXT)
