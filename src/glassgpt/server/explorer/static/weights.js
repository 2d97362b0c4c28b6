// A head's attention weights: its lower triangle, row by row, in 65,535ths.

const [RED, GREEN, BLUE] = [85, 114, 246];

// Most weights are small, so colour follows their square root.
export const shade = (weight) => Math.sqrt(weight);

export function unpack(base64) {
  const bytes = atob(base64);
  const weights = new Uint16Array(bytes.length / 2);
  for (let i = 0; i < weights.length; i++) weights[i] = bytes.charCodeAt(2 * i) | (bytes.charCodeAt(2 * i + 1) << 8);
  return weights;
}

const rowStart = (row) => (row * (row + 1)) / 2;

export const rowOf = (weights, row) => Array.from(weights.subarray(rowStart(row), rowStart(row + 1)), (w) => w / 65535);

/** Draw a head as a square. A pixel that covers several weights shows the largest, so thin lines survive. */
export function paint({ data, width }, left, top, side, weights, count) {
  const edges = Array.from({ length: side + 1 }, (_, pixel) => Math.floor((pixel * count) / side));
  const end = (pixel) => Math.max(edges[pixel + 1], edges[pixel] + 1);
  for (let y = 0; y < side; y++) {
    for (let x = 0; x < side && edges[x] <= edges[y]; x++) {
      const largest = weights ? largestOf(weights, edges[y], end(y), edges[x], end(x)) : 0;
      const at = 4 * ((top + y) * width + left + x);
      data[at] = RED;
      data[at + 1] = GREEN;
      data[at + 2] = BLUE;
      data[at + 3] = 15 + 240 * shade(largest / 65535);
    }
  }
}

function largestOf(weights, top, bottom, left, right) {
  let largest = 0;
  for (let row = top; row < bottom; row++) {
    const end = Math.min(row + 1, right);
    for (let column = left; column < end; column++) largest = Math.max(largest, weights[rowStart(row) + column]);
  }
  return largest;
}

export function put(canvas, image) {
  canvas.width = image.width;
  canvas.height = image.height;
  canvas.getContext("2d").putImageData(image, 0, 0);
}
