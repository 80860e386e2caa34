"""tools/make_tokens.py on chats as they are published. Run it with ./dev models."""

import io
import itertools
import json
import shutil
import struct
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import chat_templates as templates
import transformers
from support import IGNORED, download, make_tokens, read_records, write_tokens
from tessera_tokens import inputs

try:
    import pyarrow.parquet
except ImportError:
    pyarrow = None


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [user("Hello"), assistant("Good day."), user("Add\n\n2 + 2"), assistant("Four.")]
SHAREGPT = [
    {"from": name, "value": message["content"]}
    for name, message in zip(["human", "gpt"] * 2, CHAT)  # noqa: B905
]
TOOL = {"name": "add", "description": "Adds.", "parameters": {"properties": {"x": {}}}}
RESULT = {"role": "tool", "content": "4"}


def call(arguments, text=None):
    return assistant(text, tool_calls=[{"function": {"name": "add", "arguments": arguments}}])


class Case(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.model = download("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
        cls.tokenizer = transformers.AutoTokenizer.from_pretrained(cls.model)
        tags = ("user", "assistant", "tool", "end", "stop", "think", "/think")
        cls.tokenizer.add_tokens([f"<{tag}>" for tag in tags])
        cls.own_template = cls.tokenizer.chat_template
        patch = mock.patch.object(
            transformers.AutoTokenizer, "from_pretrained", return_value=cls.tokenizer
        )
        patch.start()
        cls.addClassCleanup(patch.stop)

    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.output = self.folder / "out.tokens"

    def run_tool(self, data, *options, name="a.jsonl", template=None):
        """`data` is a file's text, a record or a list of them, or None if the file is there."""
        if isinstance(data, (dict, list)):
            records = [data] if isinstance(data, dict) else data
            data = "".join(json.dumps(record) + "\n" for record in records)
        if data is not None:
            (self.folder / name).write_text(data, encoding="utf-8")
        self.tokenizer.chat_template = self.own_template
        if template:
            (self.folder / "t.jinja").write_text(template)
            options += ("--chat-template", self.folder / "t.jinja")
        printed = io.StringIO()
        words = ("--model", self.model, "--output", self.output, self.folder / name, *options)
        status, self.errors = make_tokens(*words, printed=printed)
        self.printed = printed.getvalue()
        return status

    def records(self, *arguments, **keywords):
        self.assertEqual(self.run_tool(*arguments, **keywords), 0, self.errors)
        return read_records(self.output)

    def learnt(self, *arguments, **keywords):
        """Each run of targets in the only record."""
        ((_, targets, _),) = self.records(*arguments, **keywords)
        runs = itertools.groupby(targets, lambda target: target != IGNORED)
        return [self.tokenizer.decode(list(run)) for trained, run in runs if trained]

    def assert_ids_of(self, messages, tools=None):
        whole = self.tokenizer.apply_chat_template(messages, tools=tools, return_dict=True)
        self.assertEqual(read_records(self.output)[0][0], whole["input_ids"])

    def assert_refused(self, message, *arguments, **keywords):
        older = write_tokens(self.output, 9, [1, 2]).read_bytes()
        self.assertEqual(self.run_tool(*arguments, **keywords), 2)
        self.assertIn(message, self.errors)
        self.assertEqual(self.output.read_bytes(), older)


class Forms(Case):
    def test_every_form_of_a_chat_gives_the_same_record(self):
        expected = self.records({"messages": [SYSTEM, *CHAT]})
        self.assert_ids_of([SYSTEM, *CHAT])
        system = {"system": "Be brief."}
        history = [["Hello", "Good day."]]
        for record in (
            {**system, "messages": CHAT},
            {**system, "messages": [SYSTEM, *CHAT]},
            {**system, "messages": json.dumps(CHAT)},
            {"system": "", "messages": [{**SYSTEM, "role": "developer"}, *CHAT]},
            {"System_Prompt": "Be brief.", "conversation": CHAT},
            {**system, "messages": [{**m, "role": m["role"].title() + " "} for m in CHAT]},
            {**system, "messages": [{**m, "tool_calls": [], "name": None} for m in CHAT]},
            {**system, "conversations": SHAREGPT},
            {**system, "prompt": CHAT[:1], "completion": CHAT[1:]},
            {**system, "prompt": "Hello", "completion": CHAT[1:]},
            dict(system, history=history, instruction="Add", input="2 + 2", output="Four."),
            dict(system, history=history, instruction="Add", context="2 + 2", response="Four."),
        ):
            with self.subTest(record):
                self.assertEqual((self.records(record), self.errors), (expected, ""))

    def test_a_pair_with_a_system_text_is_a_chat(self):
        self.records({"system": "Be brief.", "prompt": "Hello", "completion": "Good day."})
        self.assert_ids_of([SYSTEM, *CHAT[:2]])

    def test_alpaca_uses_its_text_only_without_a_template(self):
        record = {"instruction": "Hello", "input": "", "output": "Good day.", "text": "All of it"}
        self.records(record)
        self.assert_ids_of(CHAT[:2])
        self.assertIn('the field "text" is not used', self.errors)
        self.own_template = None
        self.assertEqual(self.learnt(record), ["All of it<|im_end|>"])

    def test_an_unknown_role_is_refused_until_it_is_named(self):
        record = {"messages": [CHAT[0], {"role": "Tutor", "content": "Yes."}, *CHAT[2:]]}
        self.assert_refused('line 1: message 2 of "messages": the role "Tutor" is unknown', record)
        learnt = self.learnt(record, "--role", "Tutor=assistant")
        self.assertEqual(learnt, ["Yes.<|im_end|>\n", "Four.<|im_end|>\n"])

    def test_what_is_ambiguous_or_malformed_is_refused(self):
        for data, message in (
            ({"system": "Other.", "messages": [SYSTEM, *CHAT]}, "first message disagree"),
            ({"messages": CHAT, "conversations": SHAREGPT}, '"conversations" disagree'),
            ('{"text": "a", "text": "b"}', 'line 1: "text" is given twice'),
            ({"messages": [{"role": "user", "text": "a"}]}, 'give it "role" and "content"'),
            ({"messages": [{**call({}), "role": "user"}]}, "give them to the assistant"),
            ({"messages": [assistant("", tool_calls=[{"name": "f", "args": [1]}])]}, '["args"]'),
            ({"instruction": "a", "output": "b", "history": ["c"]}, "[question, answer]"),
            ('[{"text": "a"},\n{"text": "b"}', "line 2: the list breaks off after record 2"),
        ):
            with self.subTest(data):
                self.assert_refused(message, data)

    def test_records_without_an_answer_are_skipped_and_counted(self):
        expected = self.records({"messages": CHAT})
        unanswered = [
            {"messages": CHAT[:1]},
            {"messages": []},
            {"messages": None},
            {"messages": [CHAT[0], assistant(" ")]},
            {"messages": [CHAT[0], assistant("No.", weight=0)]},
            {"instruction": "a", "output": None},
            {"prompt": "a", "completion": ""},
            {"prompt": "a", "completion": None},
        ]
        self.assertEqual(self.records([{"messages": CHAT}, *unanswered]), expected)
        self.assertRegex(self.errors, "8 records, first at .*a.jsonl, line 2: skipped")
        self.assertIn("8 more skipped", self.printed)
        self.assert_refused("nothing to learn", unanswered)

    def test_empty_turns_are_reported_and_not_learnt(self):
        record = {"messages": [user(None), assistant(""), *CHAT[2:]]}
        self.assertEqual(self.learnt(record), ["Four.<|im_end|>\n"])
        self.assertIn("a turn of the user is empty", self.errors)
        self.assertIn("a turn of the assistant is empty", self.errors)


class Files(Case):
    RECORDS = [{"messages": CHAT}, {"messages": [CHAT[0], assistant("é", weight=1)]}, {"text": "a"}]

    def test_json_is_read_under_any_name_and_in_any_layout(self):
        expected = self.records(self.RECORDS)
        layouts = (
            self.RECORDS,
            json.dumps(self.RECORDS),
            json.dumps(self.RECORDS, indent=2),
            "\n".join(json.dumps(record, indent=2) for record in self.RECORDS),
        )
        for data in layouts:
            for name, size in (("a.txt", 40), ("a", 1000), ("a.json", 1), ("a.json", 7)):
                with self.subTest(data), mock.patch.object(inputs, "CHUNK_CHARACTERS", size):
                    self.assertEqual(self.records(data, name=name), expected)

    def test_json_is_prose_only_if_the_user_says_so(self):
        for text in ('{"a": 1} is an object.', 'Title\n{"text": "a"}\n', "{'text': 'a'}"):
            self.assert_refused("pass --format text", text, name="a.txt")
            learnt = self.learnt(text, "--format", "text", name="a.txt")
            self.assertEqual(learnt, [text + "<|im_end|>"])
        self.assertEqual(self.learnt("[1] {a}", name="a.txt"), ["[1] {a}<|im_end|>"])

    def test_a_list_is_not_held_whole(self):
        chunks = iter(["[", *['{"text": "a"},'] * 1000, "]"])
        self.assertEqual(next(inputs.JsonReader(chunks).records())[1], {"text": "a"})
        self.assertGreater(len(list(chunks)), 990)

    @unittest.skipUnless(pyarrow, "it needs pyarrow")
    def test_parquet_gives_the_records_of_json(self):
        calls = {"messages": [CHAT[0], call({"x": 1}), RESULT, call({"y": 2})]}
        rows = [{"messages": None, "text": None, **row} for row in [*self.RECORDS, calls]]
        template = templates.calling("a | tojson")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), self.folder / "a.parquet")
        self.assertEqual(
            self.records(None, name="a.parquet", template=template),
            self.records(rows, template=template),
        )
        self.assert_refused("give a whole Parquet file", "PAR1", name="a.parquet")

    def test_parquet_without_pyarrow_names_the_package(self):
        with mock.patch.dict(sys.modules, pyarrow=None):
            self.assert_refused("pip install pyarrow", "PAR1", name="a.parquet")

    def test_chats_and_pairs_are_records_and_neighbouring_texts_are_one(self):
        text, pair = {"text": "one two"}, {"prompt": "", "completion": "one two"}
        (self.folder / "b.txt").write_text("one two")
        data = [text, text, pair, {"messages": CHAT}, {"text": ""}, pair, text]
        records = self.records(data, self.folder / "b.txt")
        ids = [*self.tokenizer.encode("one two"), self.tokenizer.eos_token_id]
        chat = self.tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
        self.assertEqual(
            [(ids, runs_on) for ids, _, runs_on in records],
            [(ids * 2, True), (ids, False), (chat, False), (ids, False), (ids * 2, True)],
        )
        tokens = 6 * len(ids) + len(chat)
        self.assertEqual(
            struct.unpack_from("<8sIIQQ", self.output.read_bytes()),
            (b"\x89TOKENS\n", 2, len(self.tokenizer), tokens, 5),
        )
        targets = sum(each != IGNORED for _, own, _ in records for each in own[1:])
        self.assertIn(f"{tokens} tokens, of which {targets} count in the loss, in 5", self.printed)

    def test_the_example_marks_what_is_trained_and_has_no_control_characters(self):
        self.records([{"text": "a b"}, {"prompt": "Hi\n", "completion": "\x1b[2J\u202eé"}])
        self.assertIn("a.jsonl, line 2:\n  masked  'Hi\\n'\n", self.printed)
        self.assertIn("  TRAINED '\\x1b[2J\\u202eé<|im_end|>'\n", self.printed)
        raising = "{{ raise_exception(messages[0].content) }}"
        self.assert_refused("\\x1b[2J", {"messages": [user("\x1b[2J"), CHAT[1]]}, template=raising)


class Templates(Case):
    def test_answers_are_found_whatever_the_habit(self):
        for template, expected in (
            (templates.THINKS_LAST, ["Good day.<end>", "<think></think>Four.<end>"]),
            (templates.CLOSES_CHAT, ["Good day.<end>", "Four.<end><|im_end|>"]),
            (templates.PROMPTS_TO_THINK, ["Good day.<end>", "Four.<end>"]),
            (templates.SYSTEM_LAST, ["Good day.<end>", "Four.<end>"]),
            (templates.STOPS_LAST, ["Good day.<end>", "Four.<stop>"]),
            (templates.ALWAYS_PROMPTS, ["Good day.<|im_end|>", "Four.<|im_end|>"]),
        ):
            for messages in (CHAT, [SYSTEM, *CHAT]):
                with self.subTest(template=template, messages=messages):
                    learnt = self.learnt({"messages": messages}, template=template)
                    self.assertEqual(learnt, expected)
                    self.assert_ids_of(messages)

    def test_texts_that_repeat_or_imitate_the_template_are_told_apart(self):
        texts = ["Yes", "Yes", "<assistant>Yes<end>", "<b>Yes</b>", "Yes", " Yes\n"]
        messages = [(assistant if i % 2 else user)(text) for i, text in enumerate(texts)]
        learnt = self.learnt({"messages": messages}, template=templates.PROMPTS_TO_THINK)
        self.assertEqual(learnt, [text + "<end>" for text in texts[1::2]])

    def test_consecutive_answers_are_learnt_without_their_openings(self):
        messages = [CHAT[0], CHAT[1], CHAT[3]]
        learnt = self.learnt({"messages": messages}, template=templates.STOPS_LAST)
        self.assertEqual(learnt, ["Good day.<end>", "Four.<stop>"])

    def test_answers_that_cannot_be_found_are_refused(self):
        self.assert_refused("cannot be located", {"messages": CHAT}, template=templates.COUNTS)

    def test_a_system_text_that_is_left_out_is_reported_and_can_be_kept(self):
        record = {"system": "Hello", "messages": CHAT}
        self.records(record, template=templates.SYSTEM_LAST)
        self.assertIn("line 1: the chat template leaves out a system message", self.errors)
        self.records(record, "--system-in-user", template=templates.SYSTEM_LAST)
        self.assertEqual(self.errors, "")
        self.assert_ids_of([user("Hello\n\nHello"), *CHAT[1:]])

    def test_reasoning_is_learnt_where_it_is_kept_and_reported_where_not(self):
        for answer in (assistant("<think>So</think>4"), assistant("4", reasoning_content="So")):
            for count in (1, 2):
                record = {"messages": [CHAT[0], answer] * count}
                learnt = self.learnt(record, template=templates.THINKS_LAST)
                self.assertEqual(learnt, ["4<end>", "<think>So</think>4<end>"][-count:])
                self.assertEqual("leaves out reasoning" in self.errors, count == 2)

    def test_other_parts_that_are_left_out_are_reported(self):
        messages = [CHAT[0], assistant("Yes.", name="Ann", train=False)]
        self.records({"messages": messages, "tools": [TOOL], "context": "Monday"})
        for part in ('field "name"', 'field "train"', "list of tools", '"context" is not used'):
            self.assertIn(part, self.errors)

    def test_a_turn_or_a_call_that_is_left_out_is_refused(self):
        for text in (None, "", "I will add."):
            record = {"messages": [CHAT[0], call({"x": 2}, text)]}
            self.assert_refused("leaves out a tool call of message 2", record)
        self.assert_refused("leaves out a tool call", record, template=templates.calling("''"))
        record = {"messages": [CHAT[0], RESULT, CHAT[1]]}
        self.assert_refused("the text of message 2 (tool)", record, template=templates.CLOSES_CHAT)

    def test_calls_are_learnt_in_the_form_that_the_template_wants(self):
        sharegpt = [
            {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 2}}'},
            {"from": "observation", "value": 4},
        ]
        legacy = assistant(None, function_call={"name": "add", "arguments": '{"x": 2}'})
        for turns, arguments in itertools.product(
            ([call({"x": 2}), RESULT], [call('{"x": 2}'), RESULT], [legacy, RESULT], sharegpt),
            ("a | tojson", "'' + a"),
        ):
            with self.subTest(turns=turns, arguments=arguments):
                record = {"messages": [CHAT[0], *turns * 2, CHAT[3]], "tools": json.dumps([TOOL])}
                learnt = self.learnt(record, template=templates.calling(arguments))
                self.assertEqual(learnt, ['add({"x": 2})<end>'] * 2 + ["Four.<end>"])
                self.assertEqual(self.errors, "")
                given = call('{"x": 2}' if "+" in arguments else {"x": 2}, "")
                tools = [{"type": "function", "function": TOOL}]
                self.assert_ids_of([CHAT[0], *[given, RESULT] * 2, CHAT[3]], tools)

    def test_the_text_rendered_grows_in_proportion_to_the_messages(self):
        def characters(messages):
            render, lengths = self.tokenizer.apply_chat_template, []

            def counting(*arguments, **keywords):
                lengths.append(len(text := render(*arguments, **keywords)))
                return text

            with mock.patch.object(self.tokenizer, "apply_chat_template", counting):
                self.records({"messages": messages}, template=templates.calling("a | tojson"))
            return sum(lengths)

        for start, turns in (([SYSTEM], CHAT[:2]), (CHAT[:1], [call({"x": 2}, ""), RESULT])):
            self.assertLess(characters(start + turns * 500), 11 * characters(start + turns * 50))
