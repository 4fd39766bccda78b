// The whole training loop, for any graph and state that `rewriter apply --optimizer … --state …` wrote.
import { InferenceSession, Tensor } from "./ort.wasm.min.mjs";
import { decode, encode } from "./safetensors.js";

export async function download(url) {
  const response = await fetch(url, { cache: "no-cache" });
  if (!response.ok) throw new Error(`cannot load ${url}: HTTP ${response.status}`);
  return response.arrayBuffer();
}

const isFinite = ({ data }) => data.every((x) => typeof x === "bigint" || Number.isFinite(x));

export class Trainer {
  static async load(graphUrl, stateUrl) {
    const [graph, state] = await Promise.all([download(graphUrl), download(stateUrl)]);
    return new Trainer(await InferenceSession.create(new Uint8Array(graph)), decode(state));
  }

  constructor(session, state) {
    this.session = session;
    this.start = state;
    this.updated = Object.keys(state).filter((name) => session.outputNames.includes(`${name}_next`));
    this.reset();
  }

  reset() {
    this.state = { ...this.start };
  }

  set learningRate(rate) {
    this.state.learning_rate = new Tensor(this.start.learning_rate.type, [rate], []);
  }

  /** The graph's outputs for a batch. The state stays as it is. */
  run(batch) {
    return this.session.run({ ...this.state, ...batch });
  }

  /** Learns from a batch, and returns the loss. A step that is not finite throws, and changes nothing. */
  async step(batch) {
    const outputs = await this.run(batch);
    const next = this.updated.map((name) => [name, outputs[`${name}_next`]]);
    if (!isFinite(outputs.loss) || !next.every(([, tensor]) => isFinite(tensor))) {
      throw new Error("the step gave NaN or infinity, so it was left out; lower the learning rate");
    }
    Object.assign(this.state, Object.fromEntries(next));
    return outputs.loss.data[0];
  }

  /** The weights and the optimizer's state, as a file for `rewriter export`. */
  save() {
    return encode(this.state);
  }
}
