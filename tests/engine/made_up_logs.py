"""Training logs in the forms that other programs write."""

import io
import json
import math

from engine.failures.logs.diagnosis import diagnose

NAN = math.nan
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {} GiB. GPU 0 has a total capacity of 79.15 GiB"


def read(text):
    return diagnose(io.StringIO(text))


def trainer(losses, norms=None, **extra):
    norms = [{"grad_norm": norm} for norm in norms] if norms else [{}] * len(losses)
    return "".join(f"{ {'loss': loss} | norm | extra }\n" for loss, norm in zip(losses, norms, strict=True))


def traceback(message, source="out = layer(x)"):
    return f'Traceback (most recent call last):\n  File "tune.py", line 9, in main\n    {source}\n{message}\n'


def rows(template, header=""):
    return lambda losses: header + "".join(template.format(step, loss) for step, loss in enumerate(losses, 1))


def state(losses, indent):
    history = [{"epoch": 0.1, "loss": loss, "step": step} for step, loss in enumerate(losses, 1)]
    return json.dumps({"best_metric": None, "global_step": 9, "log_history": history, "max_steps": 9}, indent=indent)


FORMATS = {
    "trainer": trainer,
    "quoted numbers": rows("{{'loss': '{1}', 'learning_rate': '2e-04', 'epoch': '0.{0:02}'}}\n"),
    "llamafactory": rows('{{"current_steps": {0}, "loss": {1}, "eval_loss": null}}\n'),
    "state": lambda losses: state(losses, 2),
    "state on one line": lambda losses: state(losses, None),
    "notebook": rows("{0}\t{1}\tNo log\n", "Step\tTraining Loss\tValidation Loss\n"),
    "pasted notebook": rows("{0} {1}\n", "Step Training\xa0Loss\n"),
    "markdown": rows("| {0} | {1} |\n", "| Step | Training Loss |\n|---|---|\n"),
    "html": rows("<tr>\n<td>{0}</td>\n<td>{1}</td>\n</tr>\n", "<tr><th>Step</th><th>Training Loss</th></tr>\n"),
    "csv": rows("{0},2e-4,{1}\r\n", "step,lr,loss\r\n"),
    "bar": rows("\r 40%|██  | {0}/20 [00:04<00:06, 2.0it/s, loss={1}]" * 4),
    "colours": rows("\x1b[32mINFO\x1b[0m step {0} loss: \x1b[1;36m{1}\x1b[0m aux loss: 0.0\n"),
    "megatron": rows(" iteration {0}/ 90 | lm loss: {1:E} | loss scale: 1.0 | number of nan iterations: 0 |\n"),
    "ms-swift": rows("{{'loss': {1}, 'token_acc': 0.6, 'global_step/max_steps': '{0}/90', 'percentage': '1.11%'}}\n"),
    "tensor": rows("Epoch 1, Loss: tensor({1}, device='cuda:0')\n"),
}


HEALTHY = trainer([2.0, 1.8, 1.7])
