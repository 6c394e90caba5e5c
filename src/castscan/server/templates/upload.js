const getElement = (id) => document.getElementById(id);
let latestRequestId = 0;
let imageUrl = null;
const INSPECTION_TIMEOUT_MS = 30000;
const HEALTH_INTERVAL_MS = 1000;
const HEALTH_TIMEOUT_MS = 2000;

async function fetchJson(path, timeoutMs, options = {}) {
  const headers = REQUIRES_TOKEN ? { Authorization: `Bearer ${getElement("token").value.trim()}` } : {};
  return (await fetch(path, { ...options, headers, signal: AbortSignal.timeout(timeoutMs) })).json();
}

// A verdict stays on screen only while the server that returned it is healthy.
async function checkHealth() {
  if (REQUIRES_TOKEN && !getElement("token").value) return clearVerdict("Enter the token.");
  const requestId = latestRequestId;
  const health = await fetchJson("health", HEALTH_TIMEOUT_MS).catch(() => ({ error: "The server does not respond." }));
  const syntheticNote = health.synthetic ? ", trained on synthetic images" : "";
  const errorMessage = health.verdict === "error" ? "The token is invalid." : health.error;
  getElement("model").textContent =
    errorMessage ?? `Model ${health.model}: ${health.detector}${syntheticNote}. ${health.statement}`;
  if (errorMessage && requestId === latestRequestId) clearVerdict(errorMessage);
}

async function pollHealth() {
  await checkHealth();
  setTimeout(pollHealth, HEALTH_INTERVAL_MS);
}

function clearVerdict(errorMessage) {
  if (["pass", "reject"].includes(getElement("banner").className)) showBanner("error", "error", errorMessage);
}

function showBanner(className, verdict, summary) {
  Object.assign(getElement("banner"), { hidden: false, className });
  getElement("verdict").textContent = verdict;
  getElement("summary").textContent = summary;
  getElement("results").hidden = true;
}

function createSvgElement(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function createDefectRow(defect, defectNumber) {
  const hasMillimeters = "length_mm" in defect;
  const [length, width, area] = hasMillimeters
    ? [defect.length_mm, defect.width_mm, defect.area_mm2]
    : [defect.length, defect.width, defect.area];
  const unit = hasMillimeters ? "mm" : "px";
  const sizeText = `${length.toFixed(1)} × ${width.toFixed(1)} ${unit}${defect.box_stands_in ? " (box)" : ""}`;
  const row = document.createElement("tr");
  for (const text of [defectNumber, defect.class, defect.score.toFixed(2), sizeText, `${area.toFixed(1)} ${unit}²`]) {
    row.insertCell().textContent = text;
  }
  return row;
}

function showResults(record, file) {
  const { width, height, defects, suspicion: anomalyRegion } = record;
  const fontSize = Math.max(width, height) / 32;
  URL.revokeObjectURL(imageUrl);
  imageUrl = URL.createObjectURL(file);
  const image = createSvgElement("image", { href: imageUrl, width, height });
  const fallbackAttributes = { x: fontSize, y: 2 * fontSize, "font-size": fontSize };
  image.onerror = () =>
    image.replaceWith(createSvgElement("text", fallbackAttributes, "This browser cannot display this format."));
  getElement("overlay").setAttribute("viewBox", `0 0 ${width} ${height}`);
  getElement("overlay").replaceChildren(
    image,
    ...defects.flatMap((defect, index) => [
      createSvgElement("polygon", { points: defect.outline.join(" "), class: defect.box_stands_in ? "box" : "" }),
      createSvgElement(
        "text",
        {
          x: Math.min(defect.box[2] + fontSize / 4, width - fontSize),
          y: Math.max(defect.box[1], fontSize),
          "font-size": fontSize,
        },
        index + 1,
      ),
    ]),
  );
  if (anomalyRegion) {
    const [x1, y1, x2, y2] = anomalyRegion.box;
    getElement("overlay").append(
      createSvgElement("polygon", { points: [x1, y1, x2, y1, x2, y2, x1, y2].join(" "), class: "box" }),
    );
  }
  getElement("defects").replaceChildren(...defects.map((defect, index) => createDefectRow(defect, index + 1)));
  getElement("results").hidden = false;
}

async function inspectFiles(files) {
  // The previous verdict is cleared immediately, and a stale response never replaces a newer one.
  const requestId = ++latestRequestId;
  const [file] = files;
  if (!file) return showBanner("error", "error", "The dropped item is not a file. Drop an image.");
  if (files.length > 1) return showBanner("error", "error", "Drop one image at a time.");
  if (file.size > MAX_UPLOAD_BYTES)
    return showBanner("error", "error", `${file.name} exceeds the limit of ${MAX_UPLOAD_BYTES / 1e6} MB.`);
  showBanner("", "…", `Inspecting ${file.name}`);
  const path = `inspect?name=${encodeURIComponent(file.name)}`;
  const record = await fetchJson(path, INSPECTION_TIMEOUT_MS, { method: "POST", body: file }).catch(
    (error) => ({ verdict: "error", error: `the server did not respond (${error.message})` }),
  );
  if (requestId !== latestRequestId) return;
  const defectCount = record.defects?.length;
  const anomalyNote = record.suspicion ? ", an anomalous region" : "";
  const summary =
    `${defectCount || "no"} defect${defectCount === 1 ? "" : "s"}${anomalyNote}, score ${record.score?.toFixed(2)}`;
  showBanner(record.verdict, record.verdict, `${file.name}: ${record.error ?? record.reason ?? summary}`);
  if (record.verdict !== "error") showResults(record, file);
}

getElement("image-input").onchange = ({ target }) => {
  inspectFiles([...target.files]);
  target.value = "";
};
getElement("token").onchange = checkHealth;
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") inspectFiles([...event.dataTransfer.files]);
  });
}
pollHealth();
