// Connects the controls, the trainer and the plots.
import { Tensor, env } from "./ort.wasm.min.mjs";
import { drawLosses, drawPlane, gridPoints } from "./plots.js";
import { decode } from "./safetensors.js";
import { Trainer, download } from "./trainer.js";

const BATCH = 64;
const STEPS = 400; // for each press of Train
const STEPS_PER_FRAME = 4;
const GRID = 64;

const element = (id) => document.getElementById(id);

function say(text, failed = false) {
  element("status").textContent = text;
  element("status").classList.toggle("failed", failed);
}

function offer(name, blob) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** The batches come in the order of the file, which is shuffled. */
function batchAt(data, step) {
  const start = (step * BATCH) % data.labels.size;
  return {
    x: new Tensor("float32", data.x.data.slice(2 * start, 2 * (start + BATCH)), [BATCH, 2]),
    labels: new Tensor("int64", data.labels.data.slice(start, start + BATCH), [BATCH]),
  };
}

function accuracy(scores, labels) {
  const right = labels.data.filter((label, index) => {
    const row = scores.data.subarray(3 * index, 3 * index + 3);
    return row.indexOf(Math.max(...row)) === Number(label);
  });
  return right.length / labels.size;
}

async function start() {
  env.wasm.numThreads = 1; // more would need cross-origin isolation, and a model this small gains nothing
  const trainer = await Trainer.load("step.onnx", "state.safetensors");
  const [train, test] = (await Promise.all(["train.safetensors", "test.safetensors"].map(download))).map(decode);
  const grid = {
    x: new Tensor("float32", gridPoints(GRID), [GRID * GRID, 2]),
    labels: new Tensor("int64", new BigInt64Array(GRID * GRID), [GRID * GRID]),
  };
  let [losses, goal, running, milliseconds, plane] = [[], STEPS, false, 0, null];

  function draw() {
    drawLosses(element("curve"), losses, goal);
    drawPlane(element("plane"), plane, train);
  }

  async function show() {
    plane = (await trainer.run(grid)).scores;
    const { scores } = await trainer.run(test);
    element("step").textContent = losses.length;
    element("loss").textContent = losses.at(-1)?.toFixed(4) ?? "–";
    element("accuracy").textContent = `${(100 * accuracy(scores, test.labels)).toFixed(1)}%`;
    element("speed").textContent = losses.length ? `${(milliseconds / losses.length).toFixed(1)} ms` : "–";
    element("train").textContent = running ? "Pause" : losses.length ? "Train more" : "Train";
    for (const id of ["reset", "save", "save-losses"]) element(id).disabled = running || !losses.length;
    draw();
  }

  async function learn() {
    if (losses.length === goal) goal += STEPS;
    say("Training…");
    try {
      while (running && losses.length < goal) {
        trainer.learningRate = Number(element("rate").value);
        const began = performance.now();
        losses.push(await trainer.step(batchAt(train, losses.length)));
        milliseconds += performance.now() - began;
        if (losses.length % STEPS_PER_FRAME === 0) {
          await show();
          await new Promise((resume) => setTimeout(resume)); // lets the browser paint, and take clicks
        }
      }
      say(`${running ? "Finished" : "Paused"} after ${losses.length} steps.`);
    } catch (error) {
      say(`Stopped: ${error.message}`, true);
    }
    running = false;
    await show();
    element("train").disabled = false;
  }

  element("train").onclick = () => {
    running = !running;
    if (running) learn();
    else element("train").disabled = true; // until the loop has ended, so that two never run
  };
  element("reset").onclick = async () => {
    trainer.reset();
    [losses, goal, milliseconds] = [[], STEPS, 0];
    await show();
    say("Ready.");
  };
  element("save").onclick = () => offer("weights.safetensors", trainer.save());
  element("save-losses").onclick = () =>
    offer("losses.csv", new Blob(["step,loss\n", ...losses.map((loss, index) => `${index + 1},${loss}\n`)]));

  await show();
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  element("train").disabled = false;
  say("Ready.");
}

start().catch((error) => say(`Cannot start: ${error.message ?? error}`, true));
