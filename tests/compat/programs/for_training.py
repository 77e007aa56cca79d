"""Libraries for training loops, optimizers and reinforcement learning."""

import tempfile

import torch
from recording import case, descend, gradients, loader, main, mlp, normal, with_gradients
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector


@case
def lightning():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(4, 8, 3)

        def training_step(self, batch):
            self.log("loss", loss := cross_entropy(self.net(batch[0]), batch[1]), on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        for epochs in 1, 2:
            trainer = lightning.Trainer(
                default_root_dir=folder,
                max_epochs=epochs,
                enable_progress_bar=False,
                accelerator="cpu",
            )
            trainer.fit(model := Classifier(), loader(), ckpt_path=checkpoint)
            checkpoint = trainer.checkpoint_callback.best_model_path
    return trainer.callback_metrics, model.state_dict(), type(trainer.logger).__name__


@case
def fastai():
    from fastai.vision.all import (
        CrossEntropyLossFlat,
        DataLoaders,
        Learner,
        TensorImage,
        accuracy,
        aug_transforms,
    )

    rows = loader().dataset
    learner = Learner(
        DataLoaders.from_dsets(rows, rows, bs=8, num_workers=0),
        mlp(4, 8, 3),
        CrossEntropyLossFlat(),
        metrics=accuracy,
    )
    with learner.no_bar(), learner.no_logging():
        learner.fit_one_cycle(2, 0.01)
        predicted, _ = learner.get_preds()
    return predicted, aug_transforms()[0](TensorImage(torch.rand(2, 3, 8, 8)), split_idx=0)


@case
def skorch():
    import pickle

    from skorch import NeuralNetClassifier, callbacks

    x, y = (each.numpy() for each in loader().dataset.tensors)
    schedule = [callbacks.LRScheduler("StepLR", step_size=1), callbacks.GradientNormClipping(1)]
    net = NeuralNetClassifier(
        mlp(4, 8, 3), criterion=nn.CrossEntropyLoss, callbacks=schedule, verbose=0
    )
    net.fit(x, y, epochs=2)
    return net.history[:, "valid_loss"], pickle.loads(pickle.dumps(net)).predict_proba(x)


@case
def ignite():
    from ignite import engine, handlers, metrics

    model = mlp(4, 8, 3)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    trainer = engine.create_supervised_trainer(model, optimizer, cross_entropy)
    scores = {"accuracy": metrics.Accuracy(), "loss": metrics.Loss(cross_entropy)}
    with tempfile.TemporaryDirectory() as folder:
        saver = handlers.Checkpoint({"model": model, "optimizer": optimizer}, folder)
        trainer.add_event_handler(engine.Events.EPOCH_COMPLETED, saver)
        trainer.run(loader(), 2)
        saver.load_objects({"model": model}, saver.last_checkpoint)
    return engine.create_supervised_evaluator(model, scores).run(loader()).metrics


@case
def pytorch_tabnet():
    from pytorch_tabnet.tab_model import TabNetClassifier

    x, y = (each.numpy() for each in loader().dataset.tensors)
    model = TabNetClassifier(verbose=0, device_name="cpu", optimizer_fn=torch.optim.SGD)
    model.fit(x, y, max_epochs=2, batch_size=16, virtual_batch_size=8)
    return model.predict_proba(x)


@case
def pytorch_optimizer():
    import pytorch_optimizer

    found = {}
    for name in [
        "lion",
        "adabelief",
        "ranger",
        "lamb",
        "adafactor",
        "madgrad",
        "prodigy",
        "shampoo",
        "adan",
        "ademamix",
    ]:
        model = mlp(4, 8, 3)
        optimizer = pytorch_optimizer.load_optimizer(name)(model.parameters(), lr=0.01)
        for x, y in loader():
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()
        found[name] = parameters_to_vector(model.parameters())
    return found


@case
def schedulefree():
    import schedulefree

    model = mlp(4, 8, 3)
    (optimizer := schedulefree.AdamWScheduleFree(model.parameters(), 0.05)).train()
    for x, y in loader():
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
    optimizer.eval()
    return parameters_to_vector(model.parameters())


@case
def higher():
    import higher

    model, (x, y) = mlp(4, 8, 3), loader().dataset.tensors
    with higher.innerloop_ctx(
        model, torch.optim.SGD(model.parameters(), 0.1), copy_initial_weights=False
    ) as (adapted, optimizer):
        optimizer.step(cross_entropy(adapted(x), y))
        return with_gradients(model, adapted(x))


@case
def pytorch_metric_learning():
    from pytorch_metric_learning import losses, miners

    model, labels = mlp(5, 8, 4), torch.arange(12) % 3
    embedded = model(normal(12, 5))
    kinds = losses.NTXentLoss(), losses.ArcFaceLoss(3, 4), losses.SupConLoss(), losses.CircleLoss()
    found = [loss(embedded, labels) for loss in kinds]
    found += [
        losses.TripletMarginLoss()(embedded, labels, miners.BatchHardMiner()(embedded, labels))
    ]
    sum(found).backward()
    return found, gradients(model)


@case
def stable_baselines3():
    import stable_baselines3 as sb

    found, early = [], {"learning_starts": 16, "batch_size": 8}
    for kind, task, options in (
        (sb.PPO, "CartPole-v1", {"n_steps": 16, "batch_size": 8, "n_epochs": 2}),
        (sb.DQN, "CartPole-v1", early),
        (sb.SAC, "Pendulum-v1", early),
    ):
        agent = kind("MlpPolicy", task, seed=0, policy_kwargs={"net_arch": [8]}, **options).learn(
            32
        )
        with tempfile.TemporaryDirectory() as folder:
            agent.save(f"{folder}/agent")
            found.append(kind.load(f"{folder}/agent").policy.parameters_to_vector())
    return found


@case
def tianshou():
    import gymnasium
    from tianshou import algorithm, data
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.utils.net.common import Net
    from tianshou.utils.torch_utils import policy_within_training_step

    env, net = gymnasium.make("CartPole-v1"), Net(state_shape=4, action_shape=2, hidden_sizes=[8])
    policy = DiscreteQLearningPolicy(model=net, action_space=env.action_space)
    dqn, buffer = algorithm.DQN(policy=policy, optim=AdamOptimizerFactory()), data.ReplayBuffer(50)
    collector = data.Collector(dqn, env, buffer)
    collector.reset(gym_reset_kwargs={"seed": 0})
    collector.collect(n_step=20)
    with policy_within_training_step(policy):
        dqn.update(buffer, 0)
    return net.state_dict()


@case
def tensordict():
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule

    batch = TensorDict({"x": normal(4, 3), "inner": {"y": normal(4, 2)}}, [4])
    module = TensorDictModule(mlp(3, 8, 2), ["x"], [("inner", "z")])
    stacked = torch.stack([module(batch.clone()), module(batch * 2)], 1)[1:3].reshape(-1)
    with (TensorDict.from_module(module).data * 0.5).to_module(module):
        halved = module(batch)["inner", "z"]
    return stacked.to_dict(), with_gradients(module, stacked["inner", "z"]), halved


@case
def torchrl():
    from tensordict.nn import TensorDictModule
    from torchrl import data, envs, modules, objectives

    env = envs.TransformedEnv(envs.GymEnv("CartPole-v1"), envs.StepCounter())
    env.set_seed(0)
    network = TensorDictModule(modules.MLP(4, 2, num_cells=[8]), ["observation"], ["action_value"])
    policy = modules.QValueActor(network, spec=env.action_spec)
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(100))
    with torch.no_grad():
        buffer.extend(rollout := env.rollout(20, policy, break_when_any_done=False))
    loss = objectives.DQNLoss(policy, action_space=env.action_spec)
    objectives.SoftUpdate(loss, eps=0.9).step()
    return rollout["observation"], descend(
        loss.parameters(), lambda: loss(buffer.sample(8))["loss"]
    )


if __name__ == "__main__":
    main()
