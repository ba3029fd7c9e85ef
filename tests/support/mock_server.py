"""An inference server on loopback that runs a transformers model and imitates several APIs and their faults.

The response layouts follow the source of vLLM 0.36 and SGLang 1.0, and the responses of Ollama 0.24.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers

OWNERS = {"vllm": "vllm", "sglang": "sglang", "ollama": "library", "openai": "other", "text-only": "other"}


class MockServer:
    """`faults` holds the names of the enabled faults, and `failures` maps a request's number to a status or "drop"."""

    def __init__(self, model_directory, api, faults=(), model_names=("served",), api_key=None):
        self.hf_model = transformers.AutoModelForCausalLM.from_pretrained(model_directory).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
        self.api = api
        self.faults = set(faults)
        self.model_names = model_names
        self.api_key = api_key
        self.failures = {}
        self.requests = []
        self.url = None

    def build_response(self, path, body):
        """Return the JSON response to a request, or None for an unknown path."""
        if path == "/v1/models":
            return {"data": [{"id": name, "owned_by": OWNERS[self.api]} for name in self.model_names]}
        handlers = {
            ("vllm", "/tokenize"): self._handle_tokenize_request,
            ("vllm", "/v1/completions"): self._complete_vllm,
            ("sglang", "/tokenize"): self._handle_tokenize_request,
            ("sglang", "/generate"): self._complete_sglang,
            ("ollama", "/api/version"): lambda body: {"version": "0.24.0"},
            ("ollama", "/api/generate"): self._complete_ollama,
            ("openai", "/v1/completions"): self._complete_openai,
            ("text-only", "/v1/completions"): self._complete_openai,
        }
        handler = handlers.get((self.api, path))
        return handler and handler(body)

    def _encode_text(self, text):
        text = text.upper() if "other tokenizer" in self.faults else text
        return self.tokenizer.encode(text)

    def _handle_tokenize_request(self, body):
        return {"tokens": self._encode_text(body["prompt"])}

    @torch.no_grad()
    def _generate_tokens(self, prompt, max_tokens, stops_at_eos=False):
        """Return the prompt as read, the generated tokens, and the log-probabilities after each position."""
        prompt = self._encode_text(prompt) if isinstance(prompt, str) else list(prompt)
        if "adds BOS" in self.faults:
            prompt = [0, *prompt]
        if "adds template" in self.faults:
            prompt = self.tokenizer.encode("<|im_start|>user\n") + prompt
        if "truncates" in self.faults:
            prompt = prompt[-70:]
        tokens = []
        while len(tokens) < max_tokens and not (stops_at_eos and tokens[-1:] == [self.tokenizer.eos_token_id]):
            logprobs = self.hf_model(torch.tensor([prompt + tokens])).logits[0].log_softmax(-1)
            if "constant logits" in self.faults:
                logprobs = torch.arange(logprobs.shape[1]).float().log_softmax(-1).expand_as(logprobs)
            choices = logprobs[-1].topk(4).indices
            tokens.append(int(choices[torch.randint(4, ()) if "samples" in self.faults else 0]))
        return prompt, tokens, logprobs

    def _complete_vllm(self, body):
        prompt, tokens, logprobs = self._generate_tokens(body["prompt"], body["max_tokens"])
        top_logprobs = [
            {f"token_id:{token}": value for token, value in get_top_logprobs(row, body["logprobs"], selected).items()}
            for row, selected in zip(logprobs[len(prompt) - 1 :], tokens, strict=True)
        ]
        choice = {"text": "", "token_ids": tokens, "logprobs": {"top_logprobs": top_logprobs}, "prompt_logprobs": None}
        if "prompt_logprobs" in body and "no prompt log-probs" not in self.faults:
            rows = logprobs[1:] if "shifted prompt log-probs" in self.faults else logprobs
            rows = [*rows, rows[-1]]
            tops = [get_top_logprobs(row, 20, target) for row, target in zip(rows, prompt[1:], strict=False)]
            choice["prompt_logprobs"] = [None, *({str(t): {"logprob": v} for t, v in top.items()} for top in tops)]
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}

    def _complete_sglang(self, body):
        prompt, tokens, logprobs = self._generate_tokens(body["input_ids"], body["sampling_params"]["max_new_tokens"])
        sequence = prompt + tokens
        selected = [
            None,
            *([float(row[token]), token, None] for row, token in zip(logprobs, sequence[1:], strict=True)),
        ]
        tops = [None, *([[v, t, None] for t, v in get_top_logprobs(row, 20).items()] for row in logprobs)]
        start = body["logprob_start_len"] % len(prompt)
        meta_info = {
            "prompt_tokens": len(prompt),
            "input_token_logprobs": [[None, prompt[start], None], *selected[start + 1 : len(prompt)]],
            "input_top_logprobs": [None, *tops[start + 1 : len(prompt)]],
            "output_token_logprobs": selected[len(prompt) :],
            "output_top_logprobs": tops[len(prompt) :],
        }
        return {"meta_info": meta_info}

    def _generate_text(self, prompt_text, max_tokens):
        """Return the prompt's length, the output text, and each printed token's text with its top log-probabilities."""
        prompt, tokens, logprobs = self._generate_tokens(prompt_text, max_tokens, stops_at_eos=True)
        steps = [
            (self.tokenizer.decode(token), {self.tokenizer.decode(t): v for t, v in get_top_logprobs(row, 20).items()})
            for token, row in zip(tokens, logprobs[len(prompt) - 1 :], strict=True)
            if token != self.tokenizer.eos_token_id
        ]
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        if "strips outputs" in self.faults:
            text = text.lstrip()
        if "echoes prompts" in self.faults:
            text = prompt_text + text
        if "empty outputs" in self.faults:
            text = ""
        return len(prompt), text, steps

    def _complete_ollama(self, body):
        prompt_length, text, steps = self._generate_text(body["prompt"], body["options"]["num_predict"])
        logprobs = [
            {
                "token": token,
                "logprob": top[token],
                "top_logprobs": [{"token": t, "logprob": v} for t, v in top.items()],
            }
            for token, top in steps
        ]
        return {"response": text, "prompt_eval_count": prompt_length, "logprobs": logprobs}

    def _complete_openai(self, body):
        prompt_length, text, steps = self._generate_text(body["prompt"], body["max_tokens"])
        logprobs = {"tokens": [token for token, _ in steps], "top_logprobs": [top for _, top in steps]}
        choice = {"text": text, "logprobs": logprobs if self.api == "openai" else None}
        return {"choices": [choice], "usage": {"prompt_tokens": prompt_length}}


def get_top_logprobs(logprobs, count, *other_tokens):
    return {token: float(logprobs[token]) for token in [*logprobs.topk(count).indices.tolist(), *other_tokens]}


@contextmanager
def serve(mock):
    """Serve `mock` on a free loopback port, and set its `url`."""
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle_request(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            with lock:
                mock.requests.append((self.path, body))
                failure = mock.failures.get(len(mock.requests))
                if mock.api_key and self.headers.get("Authorization") != f"Bearer {mock.api_key}":
                    failure = 401
                response = None if failure else mock.build_response(self.path, body)
            if failure == "drop":
                self.close_connection = True
                return
            content = json.dumps(response or {"error": body}).encode()
            self.send_response(failure or (200 if response else 404))
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = handle_request  # noqa: N815

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        mock.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield mock
        finally:
            server.shutdown()
