import pytest

from engine.runtime import smi


@pytest.fixture
def answer(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(text, status=0):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{text}'\nexit {status}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


def test_rows_keep_a_comma_in_their_last_field_and_leave_out_notices(answer):
    answer(r"WARNING: infoROM is corrupted\nGPU-a, 512, /opt/a, b/python\nGPU-b, [N/A], serve\n")
    rows = smi.query("compute-apps", "gpu_uuid", "used_memory", "process_name")
    assert rows == [["GPU-a", "512", "/opt/a, b/python"], ["GPU-b", "[N/A]", "serve"]]
    assert [smi.mib_to_bytes(row[1]) for row in rows] == [2**29, None]


def test_a_program_that_is_absent_or_fails_gives_no_rows(answer):
    assert (smi.query("gpu", "name"), smi.complaint()) == ([], "")
    answer(r"Failed to initialize NVML: Unknown Error.\nmore\n", status=255)
    assert (smi.of_first_gpu("name"), smi.complaint()) == ("", "Failed to initialize NVML: Unknown Error")
