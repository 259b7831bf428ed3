"""Reading a tuning log from a file or a pipe, and appending to it."""

import os
import subprocess
from pathlib import Path

import onnx
import pytest
from command_line import cli, refusal
from paths import DATA
from tuning_support import (
    CONV,
    META_SCHEDULE,
    META_WORKLOAD,
    good_lines,
    winning_record,
)

import packager
from packager.tune.log_file import LogWriter, read_log
from packager.tune.records import to_line

RELEASED = DATA / "release_0.3.0/net.log"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_log_cut_anywhere_can_be_appended_to(encoding, tmp_path):
    whole, log = good_lines().encode(encoding), tmp_path / "a.log"
    first = len(good_lines().splitlines()[0].encode(encoding))
    for size in [0, *range(4, first - 1, 7), *range(first, len(whole) - 3, 7)]:
        log.write_bytes(whole[:size])
        with LogWriter(log) as writer:
            writer.append(winning_record())
        records = read_log(log).records
        assert (len(records), records[-1]) == (1 + (size >= first), winning_record())
        assert log.read_text(encoding if size else "utf-8").endswith(to_line(winning_record()))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_log_that_is_not_utf_8_is_refused_and_left_alone(encoding, tmp_path):
    onnx.save(CONV, model := tmp_path / "model.onnx")
    log, refused = tmp_path / "a.log", "not UTF-8 text\n.*save it as UTF-8"
    for text in (good_lines(), "# only a comment", good_lines().replace("\n", "\r\n")):
        log.write_bytes(text.encode(encoding))
        with pytest.raises(packager.PackagerError, match=refused):
            LogWriter(log)
        assert log.read_bytes() == text.encode(encoding)
    for command in (["build", model, "-o", tmp_path / "out", "--tuning-log"], ["inspect"]):
        assert "is not UTF-8 text" in refusal(*command, log)


@pytest.mark.parametrize(
    ("damage", "lines"),
    [(b"\xff\xfe{\n", [2]), (b"# Zo\xeb\n", []), (b"\0" * 99, []), (b"{\x0c\xc2\x85}\n", [2])],
    ids=["bad bytes", "a Latin-1 comment", "zeros from a power cut", "other line breaks"],
)
def test_a_damaged_line_spoils_no_other(damage, lines, tmp_path):
    line = to_line(winning_record()).encode()
    (path := tmp_path / "a.log").write_bytes(line + damage + line)
    with LogWriter(path) as writer:
        writer.append(winning_record())
    log = read_log(path)
    assert (log.records, log.damaged_lines) == ([winning_record()] * 3, lines)


@pytest.mark.parametrize("content", [META_SCHEDULE, META_WORKLOAD])
def test_metaschedules_files_are_inspected_and_never_appended_to(content, tmp_path):
    (log := tmp_path / "database.json").write_text(content * 2)
    assert "2 TVM records" in cli("inspect", log).out
    with pytest.raises(packager.PackagerError, match="is a TVM log"):
        LogWriter(log)


@pytest.mark.parametrize("writer", [None, ["yes"], ["tr", "\\0", "x"]], ids=["device", "y", "x"])
def test_an_endless_log_or_line_is_refused(writer, tmp_path):
    onnx.save(CONV, model_file := tmp_path / "model.onnx")
    with (
        Path("/dev/zero").open("rb") as zeros,
        subprocess.Popen(writer or ["true"], stdin=zeros, stdout=subprocess.PIPE) as source,
    ):
        log = tmp_path / "endless.log"
        log.symlink_to(f"/dev/fd/{source.stdout.fileno()}" if writer else "/dev/zero")
        for command in (["build", model_file, "-o", tmp_path / "o", "--tuning-log"], ["inspect"]):
            assert "over 128 MB, the limit for a pipe or a device" in refusal(*command, log)


def test_a_log_can_come_through_a_pipe():
    with subprocess.Popen(["cat", RELEASED], stdout=subprocess.PIPE) as source:
        piped = read_log(Path(f"/dev/fd/{source.stdout.fileno()}"))
    assert piped.records == read_log(RELEASED).records


def test_each_record_and_each_new_name_is_synced(tmp_path, monkeypatch):
    log, line, synced = tmp_path / "a" / "b" / "c.log", to_line(winning_record()), []

    def note(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").resolve()
        synced.append(path if path.is_dir() else path.read_text())

    monkeypatch.setattr(os, "fsync", note)
    for _ in range(2):
        with LogWriter(log) as writer:
            writer.append(winning_record())
    assert synced == [*log.parents[:3], line, line * 2]


def test_a_log_that_cannot_be_synced_can_be_written():
    with LogWriter(Path(os.devnull)) as writer:
        writer.append(winning_record())
