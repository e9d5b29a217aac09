import os
import sys
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
import warm_python
from safetensors.torch import load_file
from tiny_encoders import tiny_encoder

from jagline import JaglineError
from jagline.recipes._text import PretrainedEncoder


@pytest.fixture
def pickled(tmp_path):
    """An encoder whose only weights are `pytorch_model.bin`."""
    folder = tiny_encoder(tmp_path / "pickled")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


@pytest.fixture
def hub(pickled):
    """The address of a hub on this machine that holds `someone/pickled`, and the paths that it is asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            asked.append(self.path)
            file = pickled / self.path.rpartition("/")[2]
            found = self.path.startswith("/someone/pickled/resolve/") and file.is_file()
            content = file.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            self.send_header(*(("ETag", sha256(content).hexdigest()) if found else ("X-Error-Code", "EntryNotFound")))
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_GET = do_HEAD = do_POST = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_the_hub_is_not_asked_to_convert_weights(hub, tmp_path):
    address, asked = hub
    script = "from jagline.recipes._text import PretrainedEncoder as E; E('someone/pickled').model(pretrained=True)"
    settings = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
    settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DISABLE_SAFETENSORS_CONVERSION": "0", "NO_PROXY": "127.0.0.1"}
    done = warm_python.run([sys.executable, "-c", script], env=os.environ | settings)
    assert asked[-1].endswith("/model.safetensors.index.json"), done.stderr
    assert "the encoder 'someone/pickled' has no safetensors weights" in done.stderr


def test_pickled_weights_are_refused_with_a_remedy_that_works(pickled, tmp_path):
    with pytest.raises(JaglineError, match="has no safetensors weights.*save_pretrained"):
        PretrainedEncoder(pickled).model(pretrained=True)
    assert "DISABLE_SAFETENSORS_CONVERSION" not in os.environ
    for kind in (transformers.AutoModel, transformers.AutoTokenizer):
        kind.from_pretrained(pickled).save_pretrained(tmp_path / "safe")
    assert PretrainedEncoder(tmp_path / "safe").model(pretrained=True).training


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    folder = tiny_encoder(tmp_path / "bare")
    for file in folder.iterdir():
        if file.name not in ("config.json", "model.safetensors"):
            file.unlink()
    with pytest.raises(JaglineError, match="has no vocabulary"):
        PretrainedEncoder(folder)
