// Draws the loss curve, and the classes that the model gives to the plane.

export const EXTENT = 2.2;
const CLASSES = [[0, 114, 178], [230, 159, 0], [0, 158, 115]]; // told apart with any colour vision

/** A cleared context in CSS pixels, sharp on any screen. */
function prepare(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const style = getComputedStyle(canvas);
  return { context, width, height, colour: (name) => style.getPropertyValue(`--${name}`) };
}

function line(context, points, colour, thickness) {
  context.beginPath();
  for (const [x, y] of points) context.lineTo(x, y);
  Object.assign(context, { strokeStyle: colour, lineWidth: thickness, lineJoin: "round" });
  context.stroke();
}

export function drawLosses(canvas, losses, lastStep) {
  const { context, width, height, colour } = prepare(canvas);
  const [left, right, top, bottom] = [46, width - 16, 10, height - 26];
  const logs = losses.map((loss) => Math.log10(Math.max(loss, 1e-6)));
  const low = Math.floor(logs.reduce((a, b) => Math.min(a, b), -2));
  const high = logs.reduce((a, b) => Math.max(a, b), 0.3);
  const x = (step) => left + ((right - left) * step) / lastStep;
  const y = (log) => bottom - ((bottom - top) * (log - low)) / (high - low);

  Object.assign(context, { font: "12px system-ui, sans-serif", fillStyle: colour("muted") });
  Object.assign(context, { textAlign: "right", textBaseline: "middle" });
  for (let power = low; power <= high; power++) {
    line(context, [[left, y(power)], [right, y(power)]], colour("rule"), 1);
    context.fillText(power < -3 ? `1e${power}` : (10 ** power).toFixed(Math.max(0, -power)), left - 8, y(power));
  }
  context.textAlign = "center";
  for (let tick = 0; tick <= 4; tick++) {
    context.fillText(Math.round((lastStep * tick) / 4), x((lastStep * tick) / 4), bottom + 16);
  }
  const means = losses.map((_, end) => {
    const recent = losses.slice(Math.max(0, end - 11), end + 1);
    return Math.log10(Math.max(recent.reduce((a, b) => a + b) / recent.length, 1e-6));
  });
  const placed = (series) => series.map((log, index) => [x(index + 1), y(log)]);
  line(context, placed(logs), colour("faint"), 1);
  line(context, placed(means), colour("accent"), 2);
}

/** The coordinates of the pixels of a square picture of the plane, row by row. */
export function gridPoints(side) {
  const at = (index) => EXTENT * ((2 * index + 1) / side - 1);
  return Float32Array.from({ length: 2 * side * side }, (_, i) =>
    i % 2 ? -at(Math.floor(i / 2 / side)) : at((i / 2) % side));
}

export function drawPlane(canvas, scores, points) {
  const { context, width, height, colour } = prepare(canvas);
  const side = Math.sqrt(scores.dims[0]);
  const image = new ImageData(side, side);
  for (let pixel = 0; pixel < side * side; pixel++) {
    const row = [...scores.data.subarray(3 * pixel, 3 * pixel + 3)];
    const odds = row.map((score) => Math.exp(score - Math.max(...row)));
    const total = odds.reduce((a, b) => a + b);
    const mixed = [0, 1, 2].map((channel) => odds.reduce((sum, p, k) => sum + p * CLASSES[k][channel], 0) / total);
    image.data.set([...mixed, 90 / total], 4 * pixel);
  }
  const small = new OffscreenCanvas(side, side);
  small.getContext("2d").putImageData(image, 0, 0);
  context.imageSmoothingQuality = "high";
  context.drawImage(small, 0, 0, width, height);

  Object.assign(context, { strokeStyle: colour("card"), lineWidth: 0.75 });
  points.labels.data.forEach((label, index) => {
    const [x, y] = points.x.data.subarray(2 * index, 2 * index + 2);
    context.beginPath();
    context.arc((width * (1 + x / EXTENT)) / 2, (height * (1 - y / EXTENT)) / 2, 2.8, 0, 2 * Math.PI);
    context.fillStyle = `rgb(${CLASSES[label]})`;
    context.fill();
    context.stroke();
  });
}
