"""Finds the files that DATA names: a file itself, or those of a data set in a folder or on the Hub."""

import os
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pissa_serve.clients.errors import InvalidRequestError, TooLargeError
from pissa_serve.service.commands.train.reading import rows
from pissa_serve.service.commands.train.reading.files import SUFFIXES, read_rows, require

FILES_SHOWN = 10
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    location: str
    subset: str | None = None
    split: str | None = None
    split_option: str = "--split"

    def __str__(self) -> str:
        return f"{self.location} ({self.split})" if self.split else self.location

    @property
    def path(self) -> Path:
        return Path(os.path.expanduser(self.location))  # noqa: PTH111 (Path would raise for an unknown user)

    @property
    def on_hub(self) -> bool:
        """A mistyped file's name is not sent to the Hub."""
        like_a_file = self.location.lower().endswith(SUFFIXES) or os.path.lexists(self.path)
        return bool(_HUB_ID.fullmatch(self.location)) and not like_a_file

    @property
    def is_data_set(self) -> bool:
        return self.on_hub or os.path.isdir(self.path)  # noqa: PTH112 (Path's can raise)

    def rows(self, columns: Collection[str]) -> Iterator[rows.Row]:
        found = (row for name, path in self._files() for row in read_rows(name, path, columns))
        count = 0
        for count, row in enumerate(found, 1):
            if count > rows.MAX_ROWS:
                raise TooLargeError(f"{self} has over {rows.MAX_ROWS:,} rows.")
            yield row
        if not count:
            raise InvalidRequestError(f"{self} holds no examples.")

    def _files(self) -> list[tuple[str, Path]]:
        if "://" in self.location:
            raise InvalidRequestError(f"{self.location} is an address. Download it, or name a data set as OWNER/NAME.")
        if not self.is_data_set:
            if self.subset or self.split:
                option = "--subset" if self.subset else self.split_option
                raise InvalidRequestError(
                    f"{option} is for a data set's folder or Hub id, and {self.location} is none."
                )
            return [(self.location, self.path)]
        files = self._chosen(self._saved_splits() or self._listed_splits())
        # `datasets` takes the files of one format, and of those only the ones that are named after a split, if any is.
        names = ", ".join(file.rpartition("/")[2] for file in files[:FILES_SHOWN])
        more = f" and {len(files) - FILES_SHOWN:,} more" if len(files) > FILES_SHOWN else ""
        print(f"{self}: reading {names}{more}.", file=sys.stderr)
        if not self.on_hub:
            return [(file, Path(file)) for file in files]
        return [(file, Path(self._ask(lambda hub, url=file: hub.DownloadManager().download(url)))) for file in files]

    def _saved_splits(self) -> dict[str, list[str]]:
        """Of a folder that `save_to_disk` wrote."""
        states = [] if self.on_hub else [*self.path.glob("state.json"), *self.path.glob("*/state.json")]
        folders = {"train" if state.parent == self.path else state.parent.name: state.parent for state in states}
        splits = {split: sorted(map(str, folder.glob("data-*.arrow"))) for split, folder in folders.items()}
        if any(splits.values()) and self.subset:
            raise InvalidRequestError(f"{self.location} has no subsets.")
        return {split: files for split, files in splits.items() if files}

    def _listed_splits(self) -> dict[str, list[str]]:
        """`datasets` only lists the files. Its readers would turn the answer "007" into 7, and "NA" into nothing."""
        name = self.location if self.on_hub else str(self.path.absolute())
        config = self._ask(lambda datasets: datasets.load_dataset_builder(name, self.subset)).config
        return {str(split): list(map(str, files)) for split, files in (config.data_files or {}).items()}

    def _chosen(self, splits: dict[str, list[str]]) -> list[str]:
        usual = "train" if self.split_option == "--split" else None
        split = self.split or (next(iter(splits)) if len(splits) == 1 else usual)
        if split is None or split not in splits:
            raise InvalidRequestError(
                f"{self.location} has the splits {', '.join(splits)}. Choose one with {self.split_option}."
            )
        return splits[split]

    def _ask(self, request: Any) -> Any:
        require("datasets", self.location)
        import datasets

        # Each would make it call a service that holds none of the files.
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
        try:
            return request(datasets)
        except Exception as error:  # datasets raises many kinds
            cause = " ".join(str(error).partition("Example of usage")[0].split())[:500]
            advice = " Choose one with --subset." if "config" in cause.lower() else ""
            what = "is no file here, and cannot be read from the Hub" if self.on_hub else "is not a data set"
            raise InvalidRequestError(f"{self.location} {what}: {cause}{advice}") from None
