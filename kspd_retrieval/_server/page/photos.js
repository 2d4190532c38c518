// Turns a file into upright pixels, and those into a small JPEG. The server gets only what the page has shown.

const KEPT_SIDE = 4096;  // Some phones allow no larger canvas.
const SENT_SIDE = 1280;
const SENT_BYTES = 900_000;  // nginx takes 1 MB by default.

/** Returns a part of a picture, with a longer side of at most `side`, on white. */
function drawn(source, side, [left, top, right, bottom] = [0, 0, source.width, source.height]) {
  const scale = Math.min(1, side / Math.max(right - left, bottom - top));
  const [width, height] = [right - left, bottom - top].map((length) => Math.max(1, Math.round(scale * length)));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(source, left, top, right - left, bottom - top, 0, 0, width, height);
  return canvas;
}

/** Some browsers ignore the rotation in a WebP's EXIF. Its header has a flag for that. */
async function isWebpWithExif(file) {
  const head = new Uint8Array(await file.slice(0, 21).arrayBuffer());
  return String.fromCharCode(...head.slice(8, 16)) === "WEBPVP8X" && Boolean(head[20] & 8);
}

/** Resolves to a canvas. The server decodes what the browser cannot, such as HEIC and TIFF. */
async function upright(file, signal) {
  const needsServer = await isWebpWithExif(file).catch(() => {
    throw new Error("That file cannot be read. Choose it again.");
  });
  const own = await createImageBitmap(file).catch(() => null);
  const byServer = () => post("preview", { image: file }, signal).then((blob) => createImageBitmap(blob));
  const bitmap = !own ? await byServer() : needsServer ? await byServer().catch(() => own) : own;
  const canvas = drawn(bitmap, KEPT_SIDE);
  bitmap.close();
  return canvas;
}

/** Resolves to the JPEG `image` of a canvas or of a box in it, with its `width` and `height`. */
async function small(picture, box) {
  const canvas = drawn(picture, SENT_SIDE, box ?? undefined);
  for (let quality = 0.92; ; quality -= 0.15) {
    const image = await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", quality));
    if (image.size <= SENT_BYTES || quality < 0.3) return { image, width: canvas.width, height: canvas.height };
  }
}

/** Resolves to the files of a drop, each with the name of the `folder` that it was in, if a folder was dropped. */
async function droppedFiles(transfer) {
  async function within(entry, folder) {
    if (entry.isFile) return [{ file: await new Promise((resolve, reject) => entry.file(resolve, reject)), folder }];
    const found = [];
    const reader = entry.createReader();
    for (let batch; (batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length; ) {
      for (const each of batch.filter(({ name }) => !name.startsWith("."))) found.push(...(await within(each, entry.name)));
    }
    return found;
  }
  const items = [...transfer.items].filter(({ kind }) => kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  return (await Promise.all(items.map(([entry, file]) => (entry?.isDirectory ? within(entry) : [{ file }])))).flat();
}
