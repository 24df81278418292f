"""symstep in place of torch.optim, inside the real libraries."""

import copy
import inspect
import pickle

import pytest
import torch
from support import (
    assert_close,
    assert_same,
    clones,
    parameters,
    params_of,
    run,
    snapshot,
    through_file,
)
from torch.optim import lr_scheduler

import symstep
from symstep import rules

SCHEDULERS = {
    "ChainedScheduler": lambda o: [[lr_scheduler.ExponentialLR(o, 0.9), lr_scheduler.StepLR(o, 2)]],
    "ConstantLR": lambda o: [o, 0.5, 2],
    "CosineAnnealingLR": lambda o: [o, 3],
    "CosineAnnealingWarmRestarts": lambda o: [o, 2],
    "CyclicLR": lambda o: [o, 0.001, 0.1, 2],
    "ExponentialLR": lambda o: [o, 0.5],
    "LambdaLR": lambda o: [o, lambda step: step / 3],
    "LinearLR": lambda o: [o],
    "MultiStepLR": lambda o: [o, [1, 3]],
    "MultiplicativeLR": lambda o: [o, lambda step: 0.7],
    "OneCycleLR": lambda o: [o, 0.1, 10],
    "PolynomialLR": lambda o: [o],
    "ReduceLROnPlateau": lambda o: [o, "min", 0.5, 0],
    "SequentialLR": lambda o: [o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [2]],
    "StepLR": lambda o: [o, 2],
}


@pytest.mark.parametrize("name", sorted(set(lr_scheduler.__all__) - {"LRScheduler"}))
def test_every_scheduler(name):
    start = parameters()
    optimizers = [package.AdamW(clones(start), lr=0.05) for package in (symstep.optim, torch.optim)]
    schedulers = [getattr(lr_scheduler, name)(*SCHEDULERS[name](o)) for o in optimizers]
    for _ in range(5):
        run(*optimizers)
        for scheduler in schedulers:
            scheduler.step(*[1.0] * ("metrics" in inspect.signature(scheduler.step).parameters))
    assert_close(*map(params_of, optimizers))


def twins():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
    model[2].weight = model[0].weight
    other = copy.deepcopy(model)
    return (model, symstep.optim.AdamW(model.parameters())), (
        other,
        torch.optim.AdamW(other.parameters()),
    )


def test_a_gradient_scaler_skips_the_steps_that_overflow(device):
    pairs = twins()
    for model, optimizer in pairs:
        scaler = torch.amp.GradScaler(device.type)
        for size in (1, 1e38, 1):
            optimizer.zero_grad()
            scaler.scale(size * model(torch.ones(4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[model[0].weight]["step"] == 2
    assert_close(*(params_of(optimizer) for _, optimizer in pairs))


@pytest.mark.parametrize("whole_step", [False, True])
def test_torch_compile_around_the_model_or_the_training_step(whole_step):
    def train(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(4)).sum().backward()
        optimizer.step()

    (model, ours), theirs = twins()
    compiled = torch.compile(train if whole_step else model, backend="aot_eager")
    for _ in range(3):
        compiled(model, ours) if whole_step else train(compiled, ours)
        train(*theirs)
    assert_close(params_of(ours), params_of(theirs[1]))


def test_a_whole_graph_cannot_hold_the_step():
    (_, optimizer), _ = twins()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(optimizer.step, backend="eager", fullgraph=True)()


@pytest.mark.parametrize("swaps", [False, True])
def test_parameters_that_are_swapped_or_pointed_into_a_vector_are_followed(swaps, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swaps)
    pairs = twins()
    for model, optimizer in pairs:
        for _ in range(2):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            vector = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
            torch.nn.utils.vector_to_parameters(vector / 2, model.parameters())
            model.load_state_dict(copy.deepcopy(model.state_dict()), assign=swaps)
    assert_close(*(list(model.parameters()) for model, _ in pairs))


def test_a_model_moved_after_its_optimizer_was_built():
    pairs = twins()
    for model, optimizer in pairs:
        model.double()
        model(torch.ones(4).double()).sum().backward()
        optimizer.step()
    assert_close(*(params_of(optimizer) for _, optimizer in pairs))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("AdamW", {"amsgrad": True}),
        ("SGD", {"momentum": 0.9}),
        ("Adagrad", {"initial_accumulator_value": 1}),
    ],
)
def test_complex_parameters_step_and_checkpoint_as_in_torch(name, settings, backend):
    start = [torch.randn(shape, dtype=torch.complex64) for shape in [(), (5,), (3, 4)]]
    ours = getattr(symstep.optim, name)(clones(start), backend=backend, flatten=True, **settings)
    theirs = getattr(torch.optim, name)(clones(start), **settings)
    for _ in range(2):
        for _ in range(2):
            for p, q in zip(params_of(ours), params_of(theirs), strict=True):
                p.grad = torch.randn_like(p).conj()
                q.grad = p.grad.resolve_conj()
            ours.step(), theirs.step()
        checkpoints = [through_file(optimizer.state_dict()) for optimizer in (ours, theirs)]
        theirs.load_state_dict(checkpoints[0]), ours.load_state_dict(checkpoints[1])
    assert_close(params_of(ours), params_of(theirs))


def test_a_pickled_optimizer_goes_on_as_the_original():
    optimizer = symstep.Optimizer(
        parameters(), rules.ema(rules.lamb), skip_nonfinite=True, backend="torch"
    )
    run(optimizer)
    twin = pickle.loads(pickle.dumps(optimizer))
    run(optimizer, twin)
    assert_same(snapshot(twin), snapshot(optimizer))


@pytest.mark.parametrize("is_given", [False, True])
def test_a_trainers_flat_buffers_keep_their_norms_per_tensor(is_given, backend):
    params, flat, gradients = parameters([(3, 5), (7,)]), torch.zeros(30), torch.zeros(30)
    parts = symstep.unflatten(flat, [(3, 5), (7,)], gradients if is_given else None, [1, 20])
    torch._foreach_copy_([part.data for part in parts], clones(params))
    ours, plain = (symstep.optim.LAMB(p, backend=backend) for p in (parts, params))
    for _ in range(3):
        ours.zero_grad()
        flat.grad = None if is_given else (gradients := torch.zeros(30))
        gradients += (fresh := torch.randn(30))
        params[0].grad, params[1].grad = fresh[1:16].view(3, 5), fresh[20:27]
        ours.step(), plain.step()
    assert_same([flat[1:16].view(3, 5), flat[20:27]], params)
    assert flat.count_nonzero() == 22
    with pytest.raises(ValueError, match="Tensor 1 does not lie within"):
        symstep.unflatten(flat, [(20,), (11,)])
    flat.data = flat.clone()
    with pytest.raises(RuntimeError, match="have moved"):
        ours.step()


def test_accelerate_saves_every_flattened_tensor_and_resumes(tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def prepared():
        accelerator = accelerate.Accelerator(cpu=True)
        model = torch.nn.Sequential(torch.nn.Linear(40, 4), torch.nn.Linear(4, 4)).bfloat16()
        formats = {"state_format": "int8", "weight_format": "split8", "backend": "torch"}
        optimizer = symstep.optim.AdamW(model.parameters(), flatten=True, **formats)
        return accelerator, accelerator.prepare(model, optimizer)[1]

    (saver, first), (loader, second) = prepared(), prepared()
    run(first, steps=2)
    saver.save_state(tmp_path)
    loader.load_state(tmp_path)
    run(first, second)
    assert_same(snapshot(second), snapshot(first))


def test_the_hugging_face_trainer_fine_tunes_saves_and_resumes(tmp_path):
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    try:
        start = transformers.AutoModelForCausalLM.from_pretrained(name, n_layer=1)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(inspect.getdoc(copy))["input_ids"]
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    # Only the words of this text, so that checkpoints are small.
    words, tokens = torch.tensor(tokens[:64]).unique(return_inverse=True)
    table = start.get_input_embeddings().weight[words].detach()
    start.resize_token_embeddings(len(words)).weight.data.copy_(table)
    data = [{"input_ids": row, "labels": row} for row in tokens.view(4, 16)]

    def train(**resume):
        model = copy.deepcopy(start)
        optimizer = symstep.Optimizer(
            model.parameters(),
            rules.schedule_free_adamw,
            lr=1e-3,
            flatten=True,
            state_format="int8",
        )
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=6,
            save_steps=3,
            logging_steps=1,
            per_device_train_batch_size=4,
            use_cpu=True,
            report_to=[],
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(optimizer, None)
        )
        trainer.train(**resume)
        return optimizer, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    whole, losses = train()
    resumed, _ = train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert losses[-1] < losses[0] / 2
    assert_same(snapshot(resumed), snapshot(whole))
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")
    assert_same(list(saved.parameters()), params_of(whole))


def test_lightning_clips_schedules_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Line(lightning.LightningModule):
        def __init__(self, package):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.package = torch.nn.Linear(4, 1), package

        def training_step(self, batch):
            return (self.layer(batch) - 3).square().mean()

        def configure_optimizers(self):
            optimizer = self.package.AdamW(self.parameters(), lr=0.1)
            return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def fit(package, epochs, resume=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(
            max_epochs=epochs,
            gradient_clip_val=0.1,
            accelerator="cpu",
            precision="bf16-mixed",
            **quiet,
        )
        trainer.fit(
            model := Line(package), torch.utils.data.DataLoader(torch.eye(4), 2), ckpt_path=resume
        )
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return list(model.parameters())

    fit(symstep.optim, 2)
    assert_close(fit(symstep.optim, 4, tmp_path / "last.ckpt"), fit(torch.optim, 4))
