"""The spec's `model` and `data`: what is trained, and on what."""

import re
from typing import Annotated, Literal

from pydantic import Field
from pydantic.alias_generators import to_camel

from trainmaster.api.base import Json, Rule, Section, at_most_one
from trainmaster.api.locations import InputLocation, ModelLocation, is_input_location

RowFormat = Literal["squad", "prompt-completion", "alpaca", "chat", "text", "tokens", "tokenized"]
FileType = Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow", "text"]
PresetName = Literal[
    "llama3-8b", "llama3-70b", "llama3.2-1b", "qwen2.5-7b", "gpt-124m", "bert-110m", "bert-110m-megatron"
]
_ONE_FILE = "[.](jsonl|ndjson|json|csv|tsv|parquet|arrow|txt|md|gz|zst|bin|idx)$"
Name = Annotated[str, Field(min_length=1, max_length=256)]


def hub_only(field: str) -> Rule:
    return Rule(
        field,
        f"{field} applies only to an hf:// source",
        f"!has(self.{field}) || (has(self.source) && self.source.startsWith('hf://'))",
        lambda section: getattr(section, field) is None or (section.source or "").startswith("hf://"),
    )


def _files_only(field: str) -> Rule:
    return Rule(
        to_camel(field),
        f"{to_camel(field)} applies only to files, not to an hf:// source",
        f"!has(self.{to_camel(field)}) || !self.source.startsWith('hf://')",
        lambda section: getattr(section, field) is None or not section.source.startswith("hf://"),
    )


class Model(Section):
    source: ModelLocation | None = Field(
        None,
        description="A Hugging Face model with safetensors weights, on the hub or in a folder; a checkpoint's folder; "
        "or job://NAME, the result of that TrainingJob.",
    )
    revision: Name | None = Field(None, description="Branch, tag or commit of a hub model. Default: main.")
    preset: PresetName | None = Field(
        None, description="A known architecture. Beside a source, it lets the operator check the job before any pod."
    )
    config: Json = Field({}, description="Overrides for keys of the model's config.json.")
    tokenizer: InputLocation | None = Field(
        None, description="A tokenizer, or a folder with vocab.json and merges.txt. Default: the source's or preset's."
    )
    image_processor: Json = Field(
        {}, description="Overrides for the settings of its image processor, such as {do_image_splitting: false}."
    )
    add_tokens: list[Name] | None = Field(
        None,
        min_length=1,
        max_length=16_384,
        description="Texts that become tokens of their own. Their embeddings are trained, also with lora.",
    )
    init: Literal["pretrained", "random"] | None = Field(
        None, description="The first weights. Default: pretrained with a source, else random."
    )

    rules = (
        hub_only("revision"),
        Rule(
            "source",
            "set source or preset",
            "has(self.source) || has(self.preset)",
            lambda model: model.source or model.preset,
        ),
    )

    @property
    def pretrained(self) -> bool:
        return self.init == "pretrained" if self.init else self.source is not None


class DataSource(Section):
    source: InputLocation = Field(
        description="A file, folder or glob, the common prefix of a .bin and .idx pair, or a data set on the hub."
    )
    name: str | None = Field(
        None,
        pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,31}$",
        description="Of a validation set, which is then also scored by itself, as NAME/metric.",
    )
    split: Name | None = Field(
        None,
        description="Split of a hub data set or a folder, or a slice: train[:500]. Default: train, or validation.",
    )
    subset: Name | None = Field(None, description="Subset (configuration) of a hub data set.")
    revision: Name | None = Field(None, description="Branch, tag or commit of a hub data set. Default: main.")
    weight: float | None = Field(
        None, gt=0, description="This source's share of the training examples, relative to the other weights."
    )
    format: RowFormat | None = Field(None, description="The shape of this source's rows. Default: data.format.")
    columns: dict[str, Name] = Field(
        {}, max_length=64, description="Column names, as ours: theirs. For example {prompt: question}."
    )
    ignore_columns: list[Name] | None = Field(None, max_length=64, description="Columns to leave out, by name.")
    image_folder: InputLocation | None = Field(
        None, description="What the rows' image paths are relative to. Default: the folder of each data file."
    )
    file_type: FileType | None = Field(None, description="Default: told from each file's ending.")
    delimiter: str | None = Field(
        None, min_length=1, max_length=1, description="Between a table's cells. Default: told from its header."
    )
    header: list[Name] | None = Field(
        None, min_length=1, max_length=1024, description="The names of a table's columns, if it has no header line."
    )
    quotes: bool | None = Field(
        None, description="Whether quotes enclose a table's cells. If false, they are text. Default: true."
    )
    encoding: Name | None = Field(None, description="Of text files, as Python names it. Default: UTF-8.")

    rules = (
        *map(hub_only, ("subset", "revision")),
        Rule(
            "split",
            "split applies only to a folder or an hf:// source",
            f"!has(self.split) || self.source.startsWith('hf://') || !self.source.matches('{_ONE_FILE}')",
            lambda entry: not entry.split or entry.source.startswith("hf://") or not re.search(_ONE_FILE, entry.source),
        ),
        *map(_files_only, ("file_type", "delimiter", "header", "quotes", "encoding")),
    )


ProblemType = Literal["singleLabel", "multiLabel", "regression"]
Sources = Annotated[list[DataSource], Field(min_length=1, max_length=128)]


class Data(Section):
    train: Sources | None = Field(None, description="What to train on.")
    validation: Sources | None = Field(None, description="What to score the model on.")
    validation_fraction: float | None = Field(
        None, gt=0, lt=1, description="Share of the training data to hold out for validation."
    )
    test_fraction: float | None = Field(
        None, gt=0, lt=1, description="Share of the training data to hold out for one test of the finished model."
    )
    allow_overlap: bool = Field(
        False, description="Score held-out rows even if training has them too, as in a test that a model can memorize."
    )
    fetch_image_urls: bool = Field(False, description="Download the images that rows name by an http or https URL.")
    mock: bool = Field(False, description="Pre-train on random tokens, to measure speed.")
    format: RowFormat | None = Field(None, description="The shape of a row. Default: told from the columns.")
    chat_template: str | None = Field(
        None,
        min_length=1,
        max_length=65_536,
        description="A Jinja chat template, or the location of its file or tokenizer. Default: the tokenizer's.",
    )
    format_options: Json = Field({}, description="Variables for the chat template, such as enable_thinking.")
    special_tokens: Literal["text", "control"] = Field(
        "text", description="What a control token is when it is typed inside a message of a chat."
    )
    overlong: Literal["truncate", "drop", "error"] | None = Field(
        None,
        description="What becomes of a row longer than training.sequenceLength, or than the model's limit. Default: "
        "a stated length may cut up to 5% of the targets, and anything more is refused.",
    )
    labels: list[Name] | None = Field(
        None,
        min_length=2,
        max_length=10_000,
        description="A classifier's classes. Where rows have numbers, 0 is the first. Default: those that the file "
        "declares, else those of the rows.",
    )
    problem_type: ProblemType | None = Field(
        None,
        description="Whether a classifier gives a text one class, any number of them, or a number. Default: told from "
        "the labels, and refused where they could be either.",
    )

    rules = (
        at_most_one("validation", "validation_fraction"),
        Rule(
            "train",
            "only validation sources take a name",
            "!has(self.train) || self.train.all(s, !has(s.name))",
            lambda data: not any(entry.name for entry in data.train or ()),
        ),
        Rule(
            "train",
            "give every source a weight, or none",
            "!has(self.train) || self.train.all(s, has(s.weight)) || self.train.all(s, !has(s.weight))",
            lambda data: len({entry.weight is None for entry in data.train or ()}) < 2,
        ),
        Rule(
            "validation",
            "validation sources take no weight: each row counts once",
            "!has(self.validation) || self.validation.all(s, !has(s.weight))",
            lambda data: not any(entry.weight for entry in data.validation or ()),
        ),
        Rule(
            "testFraction",
            "with validationFraction, it leaves nothing to train on",
            "!has(self.testFraction) || !has(self.validationFraction)"
            " || self.testFraction + self.validationFraction < 1.0",
            lambda data: (data.test_fraction or 0) + (data.validation_fraction or 0) < 1,
        ),
    )

    @property
    def locations(self) -> list[str]:
        """Of the rows and their images."""
        entries = (*(self.train or ()), *(self.validation or ()))
        return [each for entry in entries for each in (entry.source, entry.image_folder) if each]

    @property
    def template_location(self) -> str | None:
        """A template has Jinja's braces, and a location has none."""
        text = (self.chat_template or "").strip()
        return text if text and not re.search(r"\{[{%]", text) and is_input_location(text) else None
